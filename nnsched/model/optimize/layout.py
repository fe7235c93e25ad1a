"""Sinks transpositions towards the outputs, where they meet their inverses and vanish.

An importer of channels-first models wraps each convolution in a pair of them. This leaves only those
at the model's edges, and those that really reorder its data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnsched.graph.graph import Graph, Operation
from nnsched.model.optimize.extents import Dim, Dims, exact_quotient, product
from nnsched.model.optimize.movement import RESHAPES, Order, inverse, transposed, try_reshaped, with_rank
from nnsched.model.optimize.shapes import ALONG_ONE_AXIS, ELEMENTWISE, PADS, REDUCTIONS, inferred_dims
from nnsched.model.optimize.values import Node, Value

_ALONG_AXIS = (*ALONG_ONE_AXIS, "SPLIT", "SPLIT_V", "RESAMPLE", "POOL_1D")
_BY_AXIS = {
    "STRIDED_SLICE": ("begin", "end", "strides"),
    "TILE": ("multiples",),
    "ROUND_TO_8_BITS": (),
    **dict.fromkeys(PADS, ("paddings",)),
}
"""The attributes that have an entry for each axis."""
_BY_ROWS = ("FULLY_CONNECTED", "LAYER_NORMALIZATION", "RMS_NORMALIZATION")
_PASSABLE = {*ELEMENTWISE, *_ALONG_AXIS, *_BY_AXIS, *REDUCTIONS, *RESHAPES, *_BY_ROWS, "CONCATENATION"}


def feeding_transpositions(graph: Graph) -> set[Operation]:
    """The operations past which a transposition could sink until it meets another."""
    wanted, found = set[int](), set()
    for operation in reversed(graph.operations):
        passes = operation.kind in _PASSABLE and not wanted.isdisjoint(operation.outputs)
        if passes or operation.kind == "TRANSPOSE":
            wanted.update(operation.reads)
            found.add(operation)
    return found


def past_operands(node: Node, *, at_a_cost: bool = False) -> Value | None:
    """Sinks through an operation on several inputs.

    `at_a_cost` allows transposing the others to match, unless they are the larger.
    """
    if node.kind not in ELEMENTWISE and node.kind != "CONCATENATION":
        return None
    if any(value.known_dims is None or value.type.channels for value in node.operands):
        return None
    rank = max(value.rank for value in node.operands)
    turned = [(value, order) for value in node.operands if value.rank == rank and (order := _order(value))]
    if not turned:
        return None
    largest, order = max(turned, key=lambda each: _breadth(each[0]))
    back = inverse(order)

    def is_free(value: Value) -> bool:
        dims = (1,) * (rank - value.rank) + value.dims
        return value.array is not None or _order(value) == order or _moves_nothing(dims, back)

    costly = [value for value in node.operands if not is_free(value)]
    if any(not at_a_cost or _breadth(value) > _breadth(largest) for value in costly):
        return None
    if node.kind == "CONCATENATION" and order[-1] == rank - 1 and any(not value.node for value in costly):
        return None  # It adds rows to a cache, which is the larger whatever its shape suggests.
    inputs = [
        value if value.rank == 0 else transposed(with_rank(value, rank), back) for value in node.operands
    ]
    changes = {"axis": order[node["axis"]]} if node.kind == "CONCATENATION" else {}
    return transposed(node.redone(*inputs, **changes), order)


def past_source(node: Node) -> list[Value] | None:
    """Sinks through an operation that names axes of its first input."""
    order = _order(node.source) if node.operands else None
    if order is None or isinstance(node["axis"], Value) or isinstance(node["axes"], Value):
        return None
    source, dropped = transposed(node.source, inverse(order)), []
    if node.kind in _ALONG_AXIS or (node.kind == "GATHER" and node.operands[1].type.rank == 1):
        results = node.redone_all(source, axis=order[node["axis"]])
    elif node.kind in _BY_AXIS and node.types[0].rank == len(order):
        results = node.redone_all(source, **_reordered(node, inverse(order)))
    elif node.kind in ("ARGMAX", "ARGMIN"):
        dropped = [order[node["axis"]]]
        results = node.redone_all(source, axis=dropped[0])
    elif node.kind in REDUCTIONS or (node.kind == "SQUEEZE" and node["axes"]):
        axes = [order[axis] for axis in node["axes"]]
        results, dropped = node.redone_all(source, axes=axes), [] if node["keep_dims"] else axes
    else:
        return None
    left = [axis for axis in order if axis not in dropped]
    return [transposed(result, list(map(sorted(left).index, left))) if left else result for result in results]


def past_rows(node: Node) -> Value | None:
    """Sinks through an operation on each row by itself, if the transposition leaves the rows whole."""
    if node.kind not in _BY_ROWS or not node.source.known_dims or node.types[0].rank != node.source.rank:
        return None
    dense, flattening = node.kind == "FULLY_CONNECTED", node.source.made_by("RESHAPE")
    if not dense and node.operands[1].type.rank != 1:
        return None
    rows = flattening.source if flattening else node.source
    order, depth = _order(rows), node.operands[1].dims[-1]
    if not order or node.source.dims[-1] != depth:
        return None
    outer = next((at for at in reversed(range(len(order))) if product(rows.dims[at:]) == depth), None)
    if outer is None or order[outer:] != tuple(range(outer, len(order))):
        return None
    stored = transposed(rows, inverse(order))
    if not (whole := try_reshaped(stored, (*stored.dims[:outer], depth))):
        return None
    result = node.redone(whole, keep_dims=True) if dense else node.redone(whole)
    result = transposed(result, (*order[:outer], outer))
    return try_reshaped(result, (*node.source.dims[:-1], result.dims[-1]))


def _reordered(node: Node, order: Order) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name in node.attrs.keys() & set(_BY_AXIS[node.kind]):
        entries = node[name]
        if isinstance(entries, Value):
            changes[name] = entries.apply("GATHER", entries.builder.constant(order))
        else:
            changes[name] = [entries[axis] for axis in order]
    for name in node.attrs.keys() & {"begin_mask", "end_mask"}:
        changes[name] = sum((node[name] >> axis & 1) << at for at, axis in enumerate(order))
    return changes


def past_reshape(node: Node) -> Value | None:
    """Sinks through a reshaping that splits axes, or merges some that were neighbours all along."""
    order = _order(node.source) if node.kind in RESHAPES else None
    dims = inferred_dims(node)[0] if order else None
    if order is None or dims is None or (groups := _groups(node.source.dims, dims)) is None:
        return None
    source = transposed(node.source, inverse(order))
    if _moves_nothing(source.dims, order):
        return try_reshaped(source, dims)
    stored = [axis for axis, dim in enumerate(source.dims) if dim != 1]
    places: dict[int, int] = {}  # For each axis of the result, where its data lies among the stored axes.
    for before, after in groups:
        run = [stored.index(order[axis]) for axis in before]
        if run != list(range(run[0], run[0] + len(run))):
            return None
        places |= dict.fromkeys(after, run[0])
    for axis in range(len(dims)):  # An extent of 1 stays beside the axis before it.
        places.setdefault(axis, places.get(axis - 1, -1))
    layout = sorted(places, key=lambda axis: (places[axis], axis))
    result = try_reshaped(source, tuple(dims[axis] for axis in layout))
    return result and transposed(result, inverse(layout))


def _groups(before: Dims, after: Dims) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes that hold the same elements in both shapes. Extents of 1 are left out."""
    sides = [[axis for axis, dim in enumerate(dims) if dim != 1] for dims in (before, after)]
    groups = []
    while all(sides):
        old, new = [sides[0].pop(0)], [sides[1].pop(0)]
        while (held := product(before[at] for at in old)) != (taken := product(after[at] for at in new)):
            side = int(_is_larger(held, taken))
            if not sides[side]:
                return None
            (old, new)[side].append(sides[side].pop(0))
        groups.append((old, new))
    return None if any(sides) else groups


def _is_larger(first: Dim, second: Dim) -> bool:
    if isinstance(first, int) and isinstance(second, int):
        return first > second
    return exact_quotient(first, second) is not None


def into_product(node: Node) -> Value | None:
    """A matrix product takes a transposition for nothing, as a flag or in the order of its weights."""
    if node.kind == "BATCH_MATMUL" and (order := _order(y := node.operands[1])):
        if order == (*range(len(order) - 2), len(order) - 1, len(order) - 2):
            return node.redone(node.source, transposed(y, order), adj_y=not node["adj_y"])
        return None
    flattening = node.source.made_by("RESHAPE") if node.kind == "FULLY_CONNECTED" else None
    if not flattening or not (order := _order(image := flattening.source)) or order[0] != 0:
        return None
    weights, extents = node.operands[1], [dim for dim in image.dims[1:] if isinstance(dim, int)]
    flat = (image.dims[0], product(extents))
    if weights.array is None or len(extents) < image.rank - 1 or node.source.known_dims != flat:
        return None
    columns = np.transpose(weights.array.reshape(-1, *extents), inverse(order)).reshape(weights.array.shape)
    rows = try_reshaped(transposed(image, inverse(order)), flat)
    return rows and node.redone(rows, weights.builder.constant(columns, weights.type))


def as_reshape(node: Node) -> Value | None:
    """A transposition that moves only extents of 1 leaves the elements where they are."""
    if node.kind != "TRANSPOSE" or node.source.known_dims is None or not isinstance(node["perm"], tuple):
        return None
    dims = tuple(node.source.dims[axis] for axis in node["perm"])
    return try_reshaped(node.source, dims) if _moves_nothing(node.source.dims, node["perm"]) else None


def _order(value: Value) -> Order | None:
    node = value.made_by("TRANSPOSE")
    return node["perm"] if node and node.source.known_dims is not None else None


def _breadth(value: Value) -> int:
    return sum(dim != 1 for dim in value.dims)


def _moves_nothing(dims: Dims, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if dims[axis] != 1]
    return moved == sorted(moved)
