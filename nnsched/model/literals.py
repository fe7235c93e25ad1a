"""Turns what people write in Python, such as "relu6", [1, 2] or np.uint8, into a graph's own terms."""

import numbers
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnsched.core.errors import BadDataError, require
from nnsched.graph.quantization import quantize
from nnsched.graph.structure import check_type
from nnsched.graph.types import Array, ChannelScales, Kind, Shape, TensorType
from nnsched.ops.recurrence import CellActivation
from nnsched.ops.signature import Param
from nnsched.ops.windows import Padding

KindLike = Kind | DTypeLike
"""A numpy dtype, which a scale makes quantised, or a `Kind` or its label."""

_LABELS = {kind.label: kind for kind in Kind}
_PLAIN = {kind.dtype: kind for kind in Kind if not kind.is_quantized}
_QUANTIZED = {kind.dtype: kind for kind in (Kind.QUINT8, Kind.QINT8, Kind.QSYMM16, Kind.QUINT16)}
_CHOICES: Mapping[str, type[IntEnum]] = {"padding": Padding, "activation": CellActivation}


def kind_from(dtype: KindLike, *, scaled: bool) -> Kind:
    kind = _LABELS.get(dtype, dtype) if isinstance(dtype, str) else dtype
    try:
        kind = kind if isinstance(kind, Kind) else _PLAIN.get(np.dtype(kind)) or _QUANTIZED[np.dtype(kind)]
    except (TypeError, KeyError):
        raise BadDataError(f"there are no tensors of {dtype!r}; choose from: {', '.join(_LABELS)}") from None
    return _QUANTIZED.get(kind.dtype, kind) if scaled and not kind.is_quantized else kind


def shape_from(shape: Sequence[int | None] | None) -> Shape:
    if shape is None:
        return None
    valid = isinstance(shape, Sequence) and all(n is None or isinstance(n, numbers.Integral) for n in shape)
    require(valid, f"a shape is a sequence of integers, with None for an unknown extent, not {shape!r}")
    return tuple(None if extent is None else int(extent) for extent in shape)


def type_from(dtype: KindLike, shape: Shape, scale: ArrayLike, zero_point: int, axis: int = 0) -> TensorType:
    """Several scales make a tensor quantised per channel, along `axis`."""
    scales = array_from(scale).astype(np.float32)  # As files and NNAPI hold them.
    require(scales.ndim <= 1, "give one scale, or a list with one for each channel")
    require(isinstance(zero_point, numbers.Integral), f"a zero point is an integer, not {zero_point!r}")
    kind = kind_from(dtype, scaled=bool(scales.any()))
    require(not kind.is_float or not scales.any(), f"{kind} takes no scale; name an integer dtype")
    if scales.ndim:
        require(kind.dtype == np.int8, f"scales per channel need int8, not {kind.dtype}")
        type_ = TensorType(
            Kind.QCHANNEL8, shape, 0.0, int(zero_point), ChannelScales(axis, (*scales.tolist(),))
        )
    else:
        type_ = TensorType(kind, shape, float(scales), int(zero_point))
    check_type(type_)
    return type_


def array_from(value: object) -> Array:
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadDataError("the rows of a constant must have equal lengths") from None
    require(
        array.dtype.kind in "biuf", f"expected a tensor, an array or a number, not {type(value).__name__}"
    )
    return array


def possible_kinds(value: object) -> tuple[Kind, ...]:
    """What a constant may become, the likeliest first. Python's numbers and numpy's defaults adapt."""
    dtype = array_from(value).dtype.newbyteorder("=")
    floats = (Kind.FLOAT32, Kind.FLOAT16)
    if dtype == np.float64:
        return floats
    if dtype == np.int64:
        return (Kind.INT32, Kind.INT64, *floats)
    return (kind_from(dtype, scaled=False),)


def stored_as(array: Array, type_: TensorType) -> Array:
    """A read-only copy. Real numbers are quantised if the type is; integers are taken as stored."""
    if array.dtype.kind == "f" and (type_.scale or type_.channels):
        stored = np.array(quantize(array, type_), order="C")
    else:
        with np.errstate(all="ignore"):
            stored = np.array(array, type_.dtype, order="C")
        require(type_.kind.is_float or np.array_equal(stored, array), f"these values do not fit {type_.kind}")
    stored.flags.writeable = False
    return stored


def attribute_from(name: str, param: Param, value: object) -> Any:
    if isinstance(value, str) and name in _CHOICES:
        choices = {choice.name.lower(): choice for choice in _CHOICES[name]}
        require(value.lower() in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choices[value.lower()]
    plain = _plain(value)
    return (plain,) if param is Param.INTS and isinstance(plain, int) else plain


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple | range) else value
