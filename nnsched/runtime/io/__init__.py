"""A run's inputs and outputs: checking them, the memory that they live in, and results."""
