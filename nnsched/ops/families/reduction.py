"""Operations that combine the elements along axes.

When no axis is left, NNAPI gives the shape [1]. With `to_scalar` it is [], as in LiteRT.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L2, L3, L4
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import (
    BOOL,
    F16,
    F32,
    I32,
    I64,
    INTEGERS,
    QI8,
    QU8,
    QUANTIZED,
    normalized_axis,
    real,
    store,
    truncated_quotient,
    uniform_types,
    unless_requantized,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types

Axes = tuple[int, ...]

_FLAG = Attr(Param.BOOL, False)


def reduced_axes(call: Call) -> Axes:
    """The axes that a reduction, ARGMAX or ARGMIN combines: ascending, not negative, and each once."""
    rank = len(call.shape())
    if "axis" in call.attrs:
        return (normalized_axis(call["axis"], rank),)
    require(all(isinstance(axis, int) for axis in call["axes"]), "axes must be a flat list")
    return tuple(sorted({normalized_axis(axis, rank) for axis in call["axes"]})) if rank else ()


def _shapes(call: Call) -> list[Extents]:
    axes, keep = reduced_axes(call), call.attrs.get("keep_dims", False) > 0
    shape = tuple(
        1 if at in axes else extent for at, extent in enumerate(call.shape()) if keep or at not in axes
    )
    return [shape if shape or call["to_scalar"] else (1,)]


def _reduction(name: str, function: Callable[[Array, Axes], Array], types: list[Types]) -> Signature:
    def reference(call: Call, values: Array) -> Array:
        result = function(real(values, call.input()), reduced_axes(call))
        return store(np.reshape(result, call.output.extents), call.output)

    return Signature(
        name=name,
        traits=Trait.REDUCTION,
        inputs="input",
        attrs={"axes": Attr(Param.INTS), "keep_dims": _FLAG, "to_scalar": _FLAG},
        types=types,
        forms=[Form("input axes keep_dims", min(row.level for row in types if row.level))],
        level=unless_requantized,
        shapes=_shapes,
        reference=reference,
    )


def _sum(values: Array, axes: Axes) -> Array:
    return np.asarray(values.sum(axes, np.float64 if values.dtype.kind == "f" else np.int64))


def _mean(values: Array, axes: Axes) -> Array:
    divide = np.divide if values.dtype.kind == "f" else truncated_quotient
    return np.asarray(divide(_sum(values, axes), np.asarray(math.prod(values.shape[axis] for axis in axes))))


def _product(values: Array, axes: Axes) -> Array:
    return np.asarray(values.prod(axes, np.float64 if values.dtype.kind == "f" else np.int64))


def _limits(values: Array) -> tuple[float, float]:
    """What the maximum and the minimum of no values are."""
    if values.dtype.kind == "f":
        return -math.inf, math.inf
    return np.iinfo(values.dtype).min, np.iinfo(values.dtype).max


def _position_shapes(call: Call) -> list[Extents]:
    require(call.shape()[reduced_axes(call)[0]], "the axis must not be empty")
    return _shapes(call)


def _position(name: str, function: Callable[[Array, int], Array]) -> Signature:
    """The first of several equal extremes wins."""
    rows = uniform_types({F32: L3, F16: L3, I32: L3, QU8: L3, QI8: L4}, BOOL, *QUANTIZED, *INTEGERS)
    return Signature(
        name=name,
        traits=Trait.REDUCTION,
        inputs="input",
        attrs={"axis": Attr(Param.INT, -1), "to_scalar": _FLAG},
        types=[
            *(Types(row.inputs, (I32,), row.level) for row in rows),
            *(Types(row.inputs, (I64,), None) for row in rows),
        ],
        forms=[Form("input axis", L3)],
        nnapi_max_rank=None,
        shapes=_position_shapes,
        reference=lambda call, values: function(values, call["axis"]).reshape(call.output.extents),
    )


def _cumsum_shapes(call: Call) -> list[Extents]:
    normalized_axis(call["axis"], len(call.shape()))
    return [call.shape()]


def _cumsum(call: Call, values: Array) -> Array:
    direction = -1 if call["reverse"] else 1
    terms = np.moveaxis(real(values, call.input()), call["axis"], 0)[::direction]
    sums = np.cumsum(terms, 0)
    if call["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return store(np.moveaxis(sums[::direction], 0, call["axis"]), call.output)


_SUM_TYPES = uniform_types({F32: L3, F16: L3}, *QUANTIZED, *INTEGERS)
_EXTREME_TYPES = uniform_types({F32: L3, F16: L3, QU8: L3, QI8: L4}, *QUANTIZED, *INTEGERS)
_MEAN = _reduction("MEAN", _mean, uniform_types({F32: L2, F16: L3, QU8: L2, QI8: L4}, *QUANTIZED, *INTEGERS))

SIGNATURES = (
    replace(_MEAN, attrs={**_MEAN.attrs, "keep_dims": Attr(Param.INT, 0)}),
    _reduction("REDUCE_SUM", _sum, _SUM_TYPES),
    _reduction("REDUCE_PROD", _product, _SUM_TYPES),
    _reduction("REDUCE_MAX", lambda x, axes: x.max(axes, initial=_limits(x)[0]), _EXTREME_TYPES),
    _reduction("REDUCE_MIN", lambda x, axes: x.min(axes, initial=_limits(x)[1]), _EXTREME_TYPES),
    _reduction("REDUCE_ALL", np.logical_and.reduce, uniform_types({BOOL: L3})),
    _reduction("REDUCE_ANY", np.logical_or.reduce, uniform_types({BOOL: L3})),
    _position("ARGMAX", np.argmax),
    _position("ARGMIN", np.argmin),
    Signature(
        name="CUMSUM",
        traits=Trait.ALONG_AXIS,
        inputs="input",
        attrs={"axis": Attr(Param.INT, 0), "exclusive": _FLAG, "reverse": _FLAG},
        types=uniform_types({}, F32, F16, *QUANTIZED, *INTEGERS),
        shapes=_cumsum_shapes,
        reference=_cumsum,
    ),
)
