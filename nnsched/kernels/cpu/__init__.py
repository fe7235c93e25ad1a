"""A graph as command buffers of native commands, and the threads that run them."""
