"""The kernels. Their code may depend only on this package and on `simd`, which the cache watches."""
