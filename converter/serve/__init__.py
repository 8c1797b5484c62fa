"""Serving a model: `Session`, its buckets, its CUDA graphs and `decode`."""
