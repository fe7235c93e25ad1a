"""Operations that make a tensor from a few numbers, or from the shape of another."""

import math
from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L4
from nnsched.graph.sizes import Size, divide_up, is_fixed
from nnsched.graph.types import NNAPI_KINDS, Array, Extents, Kind
from nnsched.ops.movement import (
    INDEX_KINDS,
    check_quantization_kept,
    check_single,
    indexed_types,
    moved_types,
    vector,
    zeros,
)
from nnsched.ops.numeric import F16, F32, I32, I64, broadcast, normalized_axis, same_shape, uniform_types
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types


def _fill_shapes(call: Call) -> list[Extents]:
    check_single(call, 0, "value")
    return [vector(call, "shape")]


def whole_numbers(*numbers: Any) -> list[Any] | None:
    """The same numbers as integers, if each is a size or a whole number that float32 holds exactly."""
    if all(isinstance(each, Size) or (abs(each) <= 2**24 and each % 1 == 0) for each in numbers):
        return [each if isinstance(each, Size) else int(each) for each in numbers]
    return None


def _range_shapes(call: Call) -> list[Extents]:
    kind, bounds = call.output.kind, (call["start"], call["limit"], call["delta"])
    fits = kind.is_float or all(
        isinstance(n, int | Size) and abs(n) <= np.iinfo(kind.dtype).max for n in bounds
    )
    require(fits, f"start, limit and delta must be {kind}, but are {bounds}")
    whole = None if is_fixed(*bounds) else whole_numbers(*bounds)
    is_real = kind.is_float and not whole
    with np.errstate(all="ignore"):  # Floats are counted in their own precision, as in LiteRT.
        start, limit, delta = map(kind.dtype.type, bounds) if is_real else whole or bounds
        require(delta != 0, "delta must not be zero")
        steps = (limit - start) / delta if is_real else (limit - start) * (1 if delta > 0 else -1)
    require(0 <= steps < math.inf, f"steps of {delta} never lead from {start} to {limit}")
    return [(math.ceil(steps) if is_real else divide_up(steps, abs(delta)),)]


def _range(call: Call) -> Array:
    steps = np.arange(call.output.size, dtype=np.float64 if call.output.kind.is_float else np.int64)
    return np.asarray(call["start"] + steps * call["delta"])


def _one_hot_shapes(call: Call) -> list[Extents]:
    check_single(call, 1, "on_value")
    check_single(call, 2, "off_value")
    require(call["depth"] >= 0, f"depth must not be negative, but is {call['depth']}")
    shape = call.shape()
    axis = normalized_axis(call["axis"], len(shape) + 1)
    return [(*shape[:axis], call["depth"], *shape[axis:])]


def _one_hot(call: Call, indices: Array, on_value: Array, off_value: Array) -> Array:
    """By definition, an index outside the depth turns nothing on."""
    if not call.output.size:
        return zeros(call)
    hot = np.moveaxis(indices[..., None] == np.arange(call["depth"]), -1, call["axis"])
    return np.where(hot, on_value.reshape(()), off_value.reshape(()))


def _broadcast_args_shapes(call: Call) -> list[Extents]:
    return [max(call.shape(0), call.shape(1))]


def _broadcast_args(call: Call, first: Array, second: Array) -> Array:
    require(np.all(first >= 0) and np.all(second >= 0), "a shape must not have a negative extent")
    return np.array(broadcast(first.tolist(), second.tolist()), call.output.dtype)


def _diagonal_shapes(call: Call) -> list[Extents]:
    require(call.shape(), "the diagonal must have at least one axis")
    return [(*call.shape(), call.shape()[-1])]


def _set_diagonal_shapes(call: Call) -> list[Extents]:
    shape = call.shape()
    fits = len(shape) >= 2 and call.shape(1) == (*shape[:-2], min(shape[-2:]))
    require(fits, f"{call.input(1)} is not a diagonal of {call.input()}")
    return [shape]


def _with_diagonal(matrices: Array, diagonal: Array) -> Array:
    if diagonal.size:
        along = np.arange(diagonal.shape[-1])
        matrices[..., along, along] = diagonal
    return matrices


SIGNATURES = (
    Signature(
        name="FILL",
        size_attrs=("shape",),
        traits=Trait.COPY,
        inputs="value",
        attrs={"shape": Attr(Param.INTS)},
        types=moved_types({F32: L4, F16: L4, I32: L4}),
        forms=[Form("shape value", L4)],
        nnapi_max_rank=None,
        nnapi_scalars=("value",),
        keeps_quantization=True,
        shapes=_fill_shapes,
        reference=lambda call, value: np.broadcast_to(value.reshape(()), call.output.extents),
    ),
    Signature(
        name="ZEROS_LIKE",
        traits=Trait.COPY,
        inputs="input",
        types=moved_types({}),
        reads_only_shapes=True,
        shapes=same_shape,
        reference=lambda call, _: zeros(call),
    ),
    Signature(
        name="RANGE",
        size_attrs=("start", "limit"),
        inputs="",
        attrs={"start": Attr(Param.NUMBER, 0), "limit": Attr(Param.NUMBER), "delta": Attr(Param.NUMBER, 1)},
        types=uniform_types({}, I32, I64, F32),
        shapes=_range_shapes,
        reference=_range,
    ),
    Signature(
        name="ONE_HOT",
        size_attrs=("depth",),
        inputs="indices on_value off_value",
        attrs={"depth": Attr(Param.INT), "axis": Attr(Param.INT, -1)},
        types=indexed_types({}, lambda kind, index: (index, kind)),
        check=lambda call: check_quantization_kept(call, 1, 2),
        shapes=_one_hot_shapes,
        reference=_one_hot,
    ),
    Signature(
        name="MATRIX_DIAG",
        inputs="diagonal",
        types=moved_types({}),
        keeps_quantization=True,
        shapes=_diagonal_shapes,
        reference=lambda call, diagonal: _with_diagonal(zeros(call), diagonal),
    ),
    Signature(
        name="MATRIX_SET_DIAG",
        inputs="input diagonal",
        types=moved_types({}),
        check=lambda call: check_quantization_kept(call, 0, 1),
        shapes=_set_diagonal_shapes,
        reference=lambda call, matrices, diagonal: _with_diagonal(matrices.copy(), diagonal),
    ),
    Signature(
        name="RANK",
        inputs="input",
        types=[Types((kind,), (I32,), L4 if kind in NNAPI_KINDS else None) for kind in Kind],
        forms=[Form("input", L4)],
        nnapi_max_rank=None,
        nnapi_scalars=("output",),
        reads_only_shapes=True,
        shapes=lambda call: [()],
        reference=lambda call, _: np.array(len(call.shape())),
        work=lambda call: 1,
    ),
    Signature(
        name="SHAPE",
        inputs="input",
        types=[Types((kind,), (index,), None) for index in INDEX_KINDS for kind in Kind],
        reads_only_shapes=True,
        shapes=lambda call: [(len(call.shape()),)],
        reference=lambda call, _: np.array(call.shape()),
        work=lambda call: 1,
    ),
    Signature(
        name="BROADCAST_ARGS",
        inputs="first second",
        ranks={"first": 1, "second": 1},
        types=uniform_types({}, *INDEX_KINDS),
        shapes=_broadcast_args_shapes,
        reference=_broadcast_args,
    ),
)
