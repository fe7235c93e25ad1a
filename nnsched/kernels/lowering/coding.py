"""How the elements of a tensor stand for real numbers, and how they lie in memory."""

import math
from typing import NamedTuple

import numpy as np

from nnsched.graph.quantization import round_half_away
from nnsched.graph.types import Extents, TensorType

UNBOUNDED = -math.inf, math.inf


class Coding(NamedTuple):
    """A quantised element e stands for `scale * (e - zero)`. Results are kept from `low` to `high` steps."""

    scale: float
    zero: float
    low: float
    high: float


def coding_of(type_: TensorType, bounds: tuple[float, float] = UNBOUNDED) -> Coding:
    """`bounds` are the real values that an activation lets through."""
    if not type_.kind.is_quantized:
        return Coding(1, 0, *bounds)
    limits, zero = np.iinfo(type_.dtype), type_.zero_point
    low, high = np.clip(round_half_away(np.divide(bounds, type_.scale)), limits.min - zero, limits.max - zero)
    return Coding(type_.scale, zero, low, high)


def dense_strides(shape: Extents, itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
