"""Errors, priorities, feature levels and fences."""
