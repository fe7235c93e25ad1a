"""Kernels for NVIDIA GPUs, and the lowering of a graph onto them."""
