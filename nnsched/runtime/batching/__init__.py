"""Merges runs that would have to wait anyway into batches."""
