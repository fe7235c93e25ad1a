"""What it takes to keep a device elsewhere, whether in a process of ours or on a Ray cluster."""
