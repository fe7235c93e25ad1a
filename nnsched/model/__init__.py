"""Checked models: the builder, importers and rewrites."""
