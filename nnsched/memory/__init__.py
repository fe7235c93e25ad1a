"""Memory preferences, pools and packing."""
