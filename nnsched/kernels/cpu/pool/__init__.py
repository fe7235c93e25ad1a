"""The pool of threads that runs the command buffers of all models, most urgent first."""
