"""Compiles and executes plans. The only package that knows of an event loop."""
