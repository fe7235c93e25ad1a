"""Graphs as expressions with symbolic extents, and the passes that tidy what exporters write."""
