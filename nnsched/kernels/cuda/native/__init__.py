"""The code that runs on the GPU. Each function runs once, at compile time, and emits one thread's work."""
