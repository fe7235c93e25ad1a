"""The tests compile a few kernels at a time, so processes for that would cost more than they save."""

import nnsched.kernels.simd.bridge  # noqa: F401
