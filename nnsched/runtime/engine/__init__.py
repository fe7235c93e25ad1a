"""Takes a run from its checked arguments to the devices and back."""
