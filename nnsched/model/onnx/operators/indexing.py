"""Operators that read or write at positions that are data, or that find such positions."""

from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.onnx.blockwise import rows_of_matrix
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.optimize.extents import product
from nnsched.model.optimize.movement import (
    RESHAPES,
    cast,
    expanded,
    extent,
    joined,
    moved_axis,
    picked,
    reshaped,
    reshaped_by,
    shape,
    sliced,
    transposed,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.families.elements import Combine
from nnsched.ops.numeric import normalized_axis

_ONLY_MOVING = (*RESHAPES, "STRIDED_SLICE", "TRANSPOSE", "GATHER", "BROADCAST_TO", "TILE")


def _is_never_negative(indices: Value) -> bool:
    for _ in range(8):
        if node := indices.made_by(*_ONLY_MOVING):
            indices = node.source
    if node := indices.made_by("RANGE"):
        return all(isinstance(node[name], int) and node[name] >= 0 for name in ("start", "delta"))
    return bool(indices.made_by("WHERE", "ARGMAX", "ARGMIN", "TOPK_V2")) or (
        indices.array is not None and bool(np.all(indices.array >= 0))
    )


def _from_the_start(indices: Value, counts: Value) -> Value:
    """ONNX counts a negative index from the end, where GATHER refuses it."""
    if _is_never_negative(indices):
        return indices
    return indices.test("LESS", 0).select(indices + cast(counts, indices.kind), indices)


def _gather(op: Operator) -> Value:
    (data, indices), axis = op.inputs, op["axis"]
    if indices.array is not None and indices.rank == 0 and data.known_dims is not None:
        return picked(data, axis, indices.array.item())
    indices = _from_the_start(indices, extent(data, axis))
    if indices.array is not None and np.all(np.abs(indices.array) < 2**31):
        indices = cast(indices, Kind.INT32)  # NNAPI has no int64.
    return (axis in (0, -2) and rows_of_matrix(data, indices)) or data.apply("GATHER", indices, axis=axis)


def _gather_nd(op: Operator) -> Value:
    (data, indices), shared = op.inputs, op["batch_dims"] or 0
    (depth,) = op.extents(indices, "last axis of indices", slice(-1, None))
    indices = _from_the_start(
        cast(indices, Kind.INT64), sliced(shape(data), {0: slice(shared, shared + depth)})
    )
    zeros = sliced(indices, {-1: slice(1)}) * 0
    leading = [
        zeros + expanded(positions(extent(data, at)), *range(1, indices.rank - at))
        for at in range(data.rank)[:shared]
    ]
    return data.apply("GATHER_ND", joined([*leading, indices], -1))


def _scattered(op: Operator, kind: str, **attrs: Any) -> Value:
    name = op.choice("reduction", "none", "add", "mul", "max", "min", "mean") if op["reduction"] else "none"
    if name in ("add", "mul", "mean"):
        op.widen()
    data, indices, updates = op.inputs
    combine = int(Combine[{"none": "replace", "mean": "add"}.get(name, name).upper()])
    if name != "mean":
        return data.apply(kind, indices, updates, combine=combine, **attrs)
    wide = data.kind if data.kind.is_float else Kind.INT64
    ones = [filled(shape(each), op.builder.constant(1, wide)) for each in (data, updates)]
    sums, counts = (
        start.apply(kind, indices, more, combine=combine, **attrs)
        for start, more in ((cast(data, wide), cast(updates, wide)), ones)
    )
    return cast(sums / counts if data.kind.is_float else sums.apply("FLOOR_DIV", counts), data.kind)


def _scatter_elements(op: Operator) -> Value:
    return _scattered(op, "SCATTER_ELEMENTS", axis=op["axis"])


def _compress(op: Operator) -> Value:
    data, chosen = op.input(), reshaped_by(op.input(1).apply("WHERE", to=Kind.INT64), (-1,))
    return (reshaped_by(data, (-1,)) if op["axis"] is None else data).apply(
        "GATHER", chosen, axis=op["axis"] or 0
    )


def _top_k(op: Operator) -> list[Value]:
    def reversed_order(x: Value) -> Value:
        if op["largest"] != 0:
            return x
        return -x if x.kind.is_float else x.apply("BITWISE_XOR", ~np.zeros((), x.kind.dtype))

    x, k = reversed_order(moved_axis(op.input(), op["axis"], -1)), op.argument("k") or op.needed("K")
    values, indices = op.builder.apply_many("TOPK_V2", [x], [x.kind, Kind.INT64], k=k, lower_index_first=True)
    return [moved_axis(each, -1, op["axis"]) for each in (reversed_order(values), indices)]


def _unique(op: Operator) -> list[Value]:
    x, axis = (reshaped_by(op.input(), (-1,)), 0) if op["axis"] is None else (op.input(), op["axis"])
    rows = moved_axis(x, axis, 0)
    rows = reshaped(rows, (rows.dims[0], product(rows.dims[1:])))
    lists = [TensorType(Kind.INT64, (None,))] * 3
    firsts, *others = op.builder.apply_many("UNIQUE_ROWS", [rows], lists, ascending=bool(op["sorted"]))
    return [x.apply("GATHER", firsts, axis=axis), firsts, *others]


def _non_max_suppression(op: Operator) -> Value:
    boxes = op.input()
    if op["center_point_box"]:
        centres, sizes = (sliced(boxes, {-1: half}) for half in (slice(2), slice(2, None)))
        boxes = joined([centres - sizes / 2, centres + sizes / 2], -1)
    limits = dict(
        zip(("max_per_class", "iou_threshold", "score_threshold"), map(op.optional, (2, 3, 4)), strict=True)
    )
    rows = TensorType(Kind.INT64, (None, 3))
    return op.builder.apply_many("NON_MAX_SUPPRESSION_BY_CLASS", [boxes, op.input(1)], [rows], **limits)[0]


def _tensor_scatter(op: Operator) -> Value:
    """Each batch writes its update into the cache from a place of its own."""
    cache, update, starts = op.input(), op.input(1), op.optional(2)
    axis, is_circular = (
        normalized_axis(op["axis"], cache.rank),
        op.choice("mode", "linear", "circular") != "linear",
    )
    require(axis > 0, "its axis cannot be that of the batch")
    places = positions(extent(update, axis))
    places = expanded(starts, *range(1, axis + 1)) + places if starts else places
    places = places.apply("FLOOR_MOD", extent(cache, axis)) if is_circular else places
    rows = sliced(shape(update), {0: slice(axis + 1)})
    outer = [expanded(positions(extent(update, at)), *range(1, axis + 1 - at)) for at in range(axis)]
    indices = joined([expanded(each.apply("BROADCAST_TO", shape=rows), -1) for each in (*outer, places)], -1)
    return cache.apply("UPDATE_ND", indices, update)


CONVERTERS: dict[str, Converter] = {
    "TensorScatter": _tensor_scatter,
    "Gather": _gather,
    "GatherElements": lambda op: op.builder.apply("GATHER_ELEMENTS", *op.inputs, axis=op["axis"]),
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda op: _scattered(op, "UPDATE_ND"),
    "Compress": _compress,
    "NonZero": lambda op: transposed(op.input().apply("WHERE", to=Kind.INT64), (1, 0)),
    "Unique": _unique,
    "TopK": _top_k,
    "NonMaxSuppression": _non_max_suppression,
}
