"""How the elements of a tensor stand for real numbers, and how they lie in memory."""

import math
from typing import NamedTuple

import numpy as np

from nnsched.graph.quantization import nearest_steps
from nnsched.graph.types import Extents, Rounding, TensorType

UNBOUNDED = -math.inf, math.inf


class Coding(NamedTuple):
    """A quantised element e stands for `scale * (e - zero)`. Results are kept from `low` to `high` steps."""

    scale: float
    zero: float
    low: float
    high: float
    ties_to_even: int = 0


def coding_of(type_: TensorType, bounds: tuple[float, float] = UNBOUNDED) -> Coding:
    """`bounds` are the real values that an activation lets through."""
    if not type_.kind.is_quantized:
        return Coding(1, 0, *bounds)
    limits, zero = np.iinfo(type_.dtype), type_.zero_point
    low, high = np.clip(nearest_steps(np.array(bounds), type_), limits.min - zero, limits.max - zero).tolist()
    return Coding(type_.scale, zero, low, high, int(type_.rounding is not Rounding.NNAPI))


def dense_strides(shape: Extents, itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
