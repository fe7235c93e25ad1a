"""Statistics, timing and traces."""
