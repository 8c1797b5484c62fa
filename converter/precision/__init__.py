"""Deciding each node's precision."""
