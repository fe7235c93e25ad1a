"""numba code, and the lowering of a graph onto it."""
