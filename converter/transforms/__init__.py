"""Rewrites of the graph, one pattern a file, and the one driver that applies them.

`simplify` is no set of patterns: it is one walk that gives each computation a single form, and has no near misses.
"""
