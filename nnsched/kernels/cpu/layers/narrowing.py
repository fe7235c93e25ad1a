"""Keeps real weights in 16 bits where that changes none of them.

Most language models were trained in bfloat16 or float16, whatever type their files have.
"""

import numpy as np

from nnsched.core import spill
from nnsched.graph.types import Array
from nnsched.kernels.lowering.constants import once_for_each_array
from nnsched.kernels.simd import target


@once_for_each_array
def narrowest(values: Array) -> str:
    """The type that holds all of a constant's values in the fewest bytes, and that kernels can read."""
    candidates = ["bfloat16", "float16"][values.dtype == np.float16 : 1 + target.current().has_float16]
    fitting = (
        dtype
        for dtype in candidates
        if dtype == values.dtype.name or all(_fits(piece, dtype) for piece in spill.pieces(values))
    )
    return next(fitting, "float32")


def _fits(values: Array, dtype: str) -> bool:
    if dtype == "bfloat16":
        return not np.bitwise_or.reduce(values.view(np.uint32), None) & 0xFFFF
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(np.float16), values)


def stored_as(values: Array, dtype: str) -> Array:
    """numpy has no bfloat16, so that comes as its bits."""
    if dtype == "bfloat16":
        return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.asarray(values, dtype)
