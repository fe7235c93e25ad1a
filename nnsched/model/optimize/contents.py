"""Follows extents through the arithmetic that exporters do on shapes."""

from dataclasses import replace
from itertools import count

import numpy as np

from nnsched.graph.types import Kind
from nnsched.model.optimize.extents import Dim, broadcast, exact_quotient, product, total, unknown
from nnsched.model.optimize.values import Items, Node, Value
from nnsched.ops.calls import make_call
from nnsched.ops.reference import run_call
from nnsched.ops.registry import signature_of

MAX_ITEMS = 32

_MOVED = {
    **dict.fromkeys(("GATHER", "STRIDED_SLICE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS"), slice(0, 1)),
    "CONCATENATION": slice(None),
    "SELECT": slice(1, None),
    "SCATTER_ELEMENTS": slice(0, None, 2),
}
"""The inputs whose elements each of these operations only moves."""


def items_of(node: Node, output: Value) -> Items | None:
    """What is known of the elements of the node's only output."""
    type_ = output.type
    if type_.rank not in (0, 1) or not type_.is_static or type_.size > MAX_ITEMS or len(node.types) > 1:
        return None
    if node.kind == "SHAPE":
        return node.source.known_dims
    if node.kind in _MOVED and type_.kind in (Kind.INT32, Kind.INT64):
        return _moved(node, output)
    lists = [value.items for value in node.operands if value.items is not None]
    if not lists or len(lists) < len(node.operands) or node.attrs.get("activation"):
        return None
    if node.kind == "BROADCAST_ARGS":
        shapes = [tuple(item for item in items if item is not None) for items in lists]
        return broadcast(*shapes) if shapes == lists else None
    if node.kind == "CAST":
        fits = all(not isinstance(item, int) or abs(item) < 2**31 for item in lists[0])
        return lists[0] if fits and type_.kind in (Kind.INT32, Kind.INT64) else None
    if node.kind in ("ADD", "MUL", "DIV", "EQUAL"):
        first, second = (items * type_.size if len(items) == 1 else items for items in lists)
        return tuple(_combined(node.kind, *pair) for pair in zip(first, second, strict=True))
    return None


def _combined(kind: str, first: Dim | None, second: Dim | None) -> Dim | None:
    if first is None or second is None:
        return None
    known = [each for each in (first, second) if isinstance(each, int)]
    if kind == "EQUAL":
        decided = len(known) == 2 or first == second or min(known, default=0) < 0
        return int(first == second) if decided else None
    if not all(0 <= each < 2**31 for each in known):
        return None
    if kind == "DIV":
        if isinstance(first, int) and isinstance(second, int):
            return first // second if second else None
        return exact_quotient(first, second) or unknown("quotient", first, second)
    return total((first, second)) if kind == "ADD" else product((first, second))


def _moved(node: Node, output: Value) -> Items | None:
    """Lets the operation's own definition move the positions of the items."""
    if node.parameters or node.attrs.get("combine"):
        return None
    moved, arrays, positions = range(len(node.inputs))[_MOVED[node.kind]], [], count()
    items: list[Dim | None] = []
    for at, value in enumerate(node.operands):
        if at not in moved and value.array is not None:
            arrays.append(value.array)
        elif at in moved and value.type.is_static and value.type.size <= MAX_ITEMS:
            items += value.items or [None] * value.type.size
            arrays.append(np.fromiter(positions, np.int64, value.type.size).reshape(value.type.extents))
        else:
            return None
    signature = signature_of(node.kind)
    call = make_call(signature, [value.type for value in node.operands], [], node.attrs)
    (result,) = run_call(signature, replace(call, outputs=(output.type,)), arrays)
    return tuple(items[position] for position in result.flat)
