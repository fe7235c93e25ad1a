"""Reads .onnx files. Only `nnsched.load` imports this, and late, since it needs the onnx extra."""
