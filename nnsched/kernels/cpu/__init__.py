"""A graph as tables of native commands, and the threads that run them."""
