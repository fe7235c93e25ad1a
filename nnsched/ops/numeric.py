"""What most references share: real values in, an activation, and stored values out."""

import math
from collections.abc import Mapping
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np

from nnsched.core.errors import BadDataError
from nnsched.core.levels import L1, FeatureLevel
from nnsched.graph.quantization import dequantize, quantize
from nnsched.graph.sizes import is_fixed, same
from nnsched.graph.types import Array, Extents, Kind, TensorType
from nnsched.ops.signature import Attr, Call, Param, Types

F32, F16, I32, I64, BOOL = Kind.FLOAT32, Kind.FLOAT16, Kind.INT32, Kind.INT64, Kind.BOOL
QU8, QI8, QS8, QC8 = Kind.QUINT8, Kind.QINT8, Kind.QSYMM8, Kind.QCHANNEL8
QS16, QU16, F64 = Kind.QSYMM16, Kind.QUINT16, Kind.FLOAT64
INTEGERS = (I32, I64, Kind.INT16, Kind.INT8, Kind.UINT32, Kind.UINT16, Kind.UINT8)
QUANTIZED = (QU8, QI8, QS16)
"""The kinds in which models hold quantised activations."""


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
    """Values to compute with: float64 if quantised, float32 for float16, and others as they are."""
    if type_.kind.is_quantized:
        return dequantize(stored, type_)
    return without_float16(stored)


def without_float16(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype == np.float16 else values


def store(values: Array, type_: TensorType) -> Array:
    return quantize(values, type_) if type_.kind.is_quantized else np.asarray(values, type_.dtype)


def saturated(values: Array, dtype: np.dtype[Any]) -> Array:
    """As integers of this type, without their fractions and with NaN as zero."""
    limits = np.iinfo(dtype)
    highest = np.nextafter(float(limits.max + 1), 0)  # float64 cannot hold the largest int64.
    return np.asarray(np.clip(np.nan_to_num(values.astype(np.float64)), limits.min, highest), dtype)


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


def uniform_types(levels: Mapping[Kind, FeatureLevel], *beyond: Kind) -> list[Types]:
    """Rows whose operands all have one kind: NNAPI's with their levels, then any others in `beyond`.

    Whatever takes float32 takes float64 too.
    """
    kinds = (*levels, *beyond, *([F64] if F32 in (*levels, *beyond) else []))
    return [Types((kind,), (kind,), levels.get(kind)) for kind in dict.fromkeys(kinds)]


def same_shape(call: Call) -> list[Extents]:
    return [call.shape()]


def broadcast(*shapes: Extents) -> Extents:
    """The shape to which all of these stretch, when aligned at their last axes."""
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        widest = 1
        for extent in extents:  # The order of these tests leaves the weakest guard that will do.
            if same(widest, 1) or same(extent, 1) or extent == widest:
                widest = extent if same(widest, 1) or (is_fixed(extent) and extent != 1) else widest
            elif widest == 1:
                widest = extent
            elif extent != 1:
                raise BadDataError(f"{' and '.join(str(list(each)) for each in shapes)} do not broadcast")
        result.append(widest)
    return tuple(reversed(result))


def broadcast_inputs(call: Call) -> list[Extents]:
    return [broadcast(*map(call.shape, range(len(call.inputs))))]


def truncated_quotient(dividend: Array, divisor: Array) -> Array:
    """Divides integers as C does, towards zero. Division by zero gives zero."""
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def unless_requantized(call: Call) -> FeatureLevel | None:
    """The level rule where NNAPI, unlike LiteRT, wants the output quantised as the input is."""
    kept = not call.output.kind.is_quantized or call.output.quantization == call.input().quantization
    return L1 if kept else None


def if_output_spans(call: Call, low: float, high: float) -> FeatureLevel | None:
    """The level rule where NNAPI wants the 256 steps of an 8-bit output to cover exactly this range."""
    output = call.output
    if output.kind not in (QU8, QI8):
        return L1
    lowest = (np.iinfo(output.dtype).min - output.zero_point) * output.scale
    return L1 if (lowest, output.scale) == (low, (high - low) / 256) else None
