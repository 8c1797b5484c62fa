"""Deciding each node's precision, and then inserting the Casts."""
