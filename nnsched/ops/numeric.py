"""What most references share: real values in, an activation, and stored values out."""

import math
from enum import IntEnum

import numpy as np

from nnsched.core.errors import BadDataError
from nnsched.graph.quantization import dequantize, quantize
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.ops.signature import Attr, Call, Param

F32, F16, I32, I64, BOOL = Kind.FLOAT32, Kind.FLOAT16, Kind.INT32, Kind.INT64, Kind.BOOL
QU8, QI8, QS8, QC8 = Kind.QUINT8, Kind.QINT8, Kind.QSYMM8, Kind.QCHANNEL8
QS16, QU16 = Kind.QSYMM16, Kind.QUINT16


class Activation(IntEnum):
    """NNAPI's fuse codes."""

    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3


ACTIVATION = {"activation": Attr(Param.INT, Activation.NONE)}
_RANGES = {0: (-math.inf, math.inf), 1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}


def activation_range(call: Call) -> tuple[float, float]:
    """The real values that the call's fused activation lets through. Refuses an unknown one."""
    code = call.attrs.get("activation", Activation.NONE)
    if code not in _RANGES:
        raise BadDataError(f"there is no fused activation {code}")
    return _RANGES[code]


def real(stored: Array, type_: TensorType) -> Array:
    """Values to compute with: float64 if quantised, float32 for floats, and integers as they are."""
    if type_.kind.is_quantized:
        return dequantize(stored, type_)
    return stored.astype(np.float32, copy=False) if type_.kind.is_float else stored


def store(values: Array, type_: TensorType) -> Array:
    return quantize(values, type_) if type_.kind.is_quantized else np.asarray(values, type_.dtype)


def store_activated(values: Array, call: Call) -> Array:
    """The call's output for these real values, after its fused activation."""
    low, high = activation_range(call)
    if low > -math.inf:
        values = np.clip(values, int(low), None if high == math.inf else int(high))
    return store(values, call.output)


def normalized_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadDataError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
