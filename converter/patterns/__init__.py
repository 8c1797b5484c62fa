"""Folds and fusions, one pattern a file."""
