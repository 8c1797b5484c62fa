"""Showing a conversion to people and to pipelines."""
