"""The kit for device authors."""
