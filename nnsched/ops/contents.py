"""Follows sizes through the arithmetic that exporters do on shapes.

The contents of a short tensor of integers are an array of objects, each an int or a `Size`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from nnsched.graph.sizes import LARGEST, Size, choose, equal, is_fixed, larger, less, smaller
from nnsched.graph.types import Array, Extents, Kind, TensorType
from nnsched.ops.families.reduction import reduced_axes
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call, Trait

_MAX_ITEMS = 64
_EXACT = 2**24
_LARGEST_FACTOR = 2**40
_KINDS = Kind.INT32, Kind.INT64, Kind.BOOL


def _truncated_quotient(a: int, b: int) -> int:
    return choose(less(a, 0), -(-a // b), a // b)


def _selected(condition: int, if_true: int, if_false: int) -> int:
    """Exporters write the largest integer for "no limit". A guard keeps that out of the polynomials."""
    if any(is_fixed(each) and abs(each) > _LARGEST_FACTOR for each in (if_true, if_false)):
        return if_true if condition else if_false
    return choose(condition, if_true, if_false)


_FORMULAS: dict[str, Callable[..., int]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "ABS": abs,
    "CAST": lambda a: a,
    "DIV": operator.floordiv,
    "FLOOR_DIV": operator.floordiv,
    "FLOOR_MOD": operator.mod,
    "TRUNCATE_MOD": lambda a, b: a - _truncated_quotient(a, b) * b,
    "MINIMUM": smaller,
    "MAXIMUM": larger,
    "EQUAL": equal,
    "NOT_EQUAL": lambda a, b: 1 - equal(a, b),
    "LESS": less,
    "LESS_EQUAL": lambda a, b: less(a, b + 1),
    "GREATER": lambda a, b: less(b, a),
    "GREATER_EQUAL": lambda a, b: less(b, a + 1),
    "LOGICAL_AND": smaller,
    "LOGICAL_OR": larger,
    "LOGICAL_NOT": lambda a: 1 - a,
    "SELECT": _selected,
}
_DIVISIONS = "DIV", "FLOOR_DIV", "FLOOR_MOD", "TRUNCATE_MOD"
_REDUCTIONS: dict[str, Callable[[int, int], int]] = {
    "REDUCE_SUM": operator.add,
    "REDUCE_PROD": operator.mul,
    **dict.fromkeys(("REDUCE_MIN", "REDUCE_ALL"), smaller),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_ANY"), larger),
}
_INDICES = {"GATHER": 1, "GATHER_ND": 1, "GATHER_ELEMENTS": 1, "SCATTER_ELEMENTS": 1, "UPDATE_ND": 1}
"""Where each of these has its indices, which must be fixed."""


def may_hold_sizes(type_: TensorType) -> bool:
    """Whether the tensor is short enough, as far as its shape is known."""
    known = [extent for extent in type_.shape or () if extent is not None]
    return type_.kind in _KINDS and not type_.scale and is_fixed(*known) and math.prod(known) <= _MAX_ITEMS


def follows_sizes(kind: str) -> bool:
    moves = signature_of(kind).traits & (Trait.COPY | Trait.RESHAPE | Trait.SHUFFLE) or kind in _INDICES
    barred = signature_of(kind).traits & Trait.PAD or kind in ("EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE")
    return kind in _FORMULAS or kind in _REDUCTIONS or bool(moves and not barred)


def whole_contents(value: Array) -> Array | None:
    """Those of a short constant of floats, if each is a whole number."""
    is_whole = value.size <= _MAX_ITEMS and all(abs(each) <= _EXACT and each % 1 == 0 for each in value.flat)
    return objects(list(map(int, value.flat)), value.shape) if is_whole else None


def followed_in_floats(kind: str, call: Call, inputs: Sequence[Array]) -> Array | None:
    """Exporters also cast sizes to float32, for a RANGE. It is exact for as long as they stay small."""
    is_short = may_hold_sizes(TensorType(Kind.INT64, call.output.shape))
    if call.output.kind is not Kind.FLOAT32 or not is_short or kind in _DIVISIONS:
        return None
    results = followed(kind, call, inputs)
    return results[0] if results and all(-_EXACT <= each <= _EXACT for each in results[0].flat) else None


def objects(items: Sequence[int], shape: Extents) -> Array:
    """numpy would ask each size for its value, if it were given them as a list."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def followed(kind: str, call: Call, inputs: Sequence[Array]) -> list[Array] | None:
    """The contents of the outputs, for an operation that `follows_sizes`; or None if only a run can tell."""
    if call.attrs.get("activation") or call.attrs.get("combine"):
        return None
    if kind in _REDUCTIONS:
        return _reduced(kind, call, inputs[0])
    return _computed(kind, call, inputs) if kind in _FORMULAS else _moved(kind, call, inputs)


def _computed(kind: str, call: Call, inputs: Sequence[Array]) -> list[Array] | None:
    formula, shape = _FORMULAS[kind], call.output.extents
    if kind == "CAST" and call.output.kind is Kind.BOOL:
        formula = lambda a: 1 - equal(a, 0)  # noqa: E731
    elif kind == "DIV" and call["truncate"]:
        formula = _truncated_quotient
    columns = [np.broadcast_to(each, shape).ravel().tolist() for each in inputs]
    if kind in _DIVISIONS and not all(divisor > 0 for divisor in columns[1]):
        return None
    return _if_in_range(list(map(formula, *columns)), call)


def _reduced(kind: str, call: Call, data: Array) -> list[Array] | None:
    if not data.size:
        return None
    axes = reduced_axes(call)
    rows = np.moveaxis(data, axes, range(-len(axes), 0)).reshape(call.output.size, -1)
    return _if_in_range([reduce(_REDUCTIONS[kind], row) for row in rows.tolist()], call)


def _if_in_range(items: list[int], call: Call) -> list[Array] | None:
    """Sizes do not wrap round as a tensor's integers do."""
    limit = 2 ** (8 * call.output.dtype.itemsize - 1)
    if any(isinstance(each, Size) and max(map(abs, each.terms.values())) > _LARGEST_FACTOR for each in items):
        return None
    if not all((limit > LARGEST and isinstance(each, Size)) or -limit <= each < limit for each in items):
        return None
    return [objects(items, call.output.extents)]


def _moved(kind: str, call: Call, inputs: Sequence[Array]) -> list[Array] | None:
    """Lets the operation's own definition move the positions of the items."""
    items: list[int] = []
    arrays: list[Any] = []
    for at, each in enumerate(inputs):
        if at != _INDICES.get(kind):
            arrays.append(np.arange(len(items), len(items) + each.size).reshape(each.shape))
            items += each.ravel().tolist()
        elif is_fixed(*each.flat):
            arrays.append(each.astype(np.int64))
        else:
            return None
    outputs = tuple(TensorType(Kind.INT64, each.shape) for each in call.outputs)
    results: Any = signature_of(kind).reference(replace(call, outputs=outputs), *arrays)
    results = results if isinstance(results, list | tuple) else [results]
    return [objects([items[at] for at in np.ravel(each)], np.shape(each)) for each in results]
