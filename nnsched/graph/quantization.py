"""Conversion between real numbers and the integers that stand for them."""

import numpy as np

from nnsched.graph.types import Array, Rounding, TensorType


def scales(type_: TensorType, rank: int) -> Array:
    """The scale, shaped to broadcast against a tensor of this type and rank."""
    if type_.channels is None:
        return np.asarray(type_.scale, np.float64)
    shape = [-1 if axis == type_.channels.axis else 1 for axis in range(rank)]
    return np.asarray(type_.channels.scales, np.float64).reshape(shape)


def round_half_away(values: Array) -> Array:
    """Rounds as C does; numpy sends halves to the even neighbour."""
    return np.asarray(np.trunc(values + np.copysign(0.5, values)))


def dequantize(stored: Array, type_: TensorType) -> Array:
    """The real values, in float64, which holds sums of products of the stored integers exactly."""
    return np.asarray((stored.astype(np.float64) - type_.zero_point) * scales(type_, stored.ndim))


def nearest_steps(real: Array, type_: TensorType) -> Array:
    """How many whole steps each number lies from zero."""
    scale = scales(type_, np.ndim(real))
    with np.errstate(all="ignore"):
        if type_.rounding is Rounding.NNAPI:
            return round_half_away(np.asarray(real, np.float64) / scale)
        real, scale = np.asarray(real, np.float32), scale.astype(np.float32)
        return np.asarray(np.rint(real / scale if type_.rounding is Rounding.ONNX else real * (1 / scale)))


def quantize(real: Array, type_: TensorType) -> Array:
    """The nearest stored integers, saturating at the ends of their range. NaN stands for zero."""
    limits = np.iinfo(type_.dtype)
    stored = np.clip(np.nan_to_num(nearest_steps(real, type_)) + type_.zero_point, limits.min, limits.max)
    return np.asarray(stored).astype(type_.dtype)
