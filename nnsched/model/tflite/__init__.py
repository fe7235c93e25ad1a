"""Imports .tflite files: `reader` makes plain data of one, and `convert` makes a model of that."""
