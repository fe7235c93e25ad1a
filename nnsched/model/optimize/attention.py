"""Recognises scaled dot-product attention, however its heads were split and its scores masked."""

import math
from dataclasses import dataclass, replace

from nnsched.model.optimize.extents import Dim, Unknown, exact_quotient
from nnsched.model.optimize.formulas import scalar, scaling
from nnsched.model.optimize.movement import expanded, reshaped, transposed, with_rank
from nnsched.model.optimize.values import Node, Value

_SWAMPING = -1e20
"""Adding a score to this or less changes nothing, so adding it is the same as selecting it."""
_MAX_STEPS = 6
_HEADS_SECOND = (0, 2, 1, 3)


@dataclass(frozen=True, slots=True)
class _Scores:
    """`scale * product`, plus each mask times its own factor."""

    product: Node
    scale: float = 1.0
    masks: tuple[tuple[Value | Node, float], ...] = ()
    """A node is a SELECT between the scores and a swamping constant."""


def attend(query: Value, key: Value, value: Value, mask: Value | None, scale: float, causal: bool) -> Value:
    """Takes and gives [batch, heads, length, depth]. The reordering cancels against the model's own."""
    heads, depth = query.dims[1], value.dims[3]
    assert isinstance(heads, int)
    inputs = map(_merged_heads, (query, key, value))
    result = query.builder.apply("ATTENTION", *inputs, mask, heads=heads, scale=scale, causal=causal)
    return transposed(reshaped(result, (*result.dims[:2], heads, depth)), _HEADS_SECOND)


def _merged_heads(value: Value) -> Value:
    batch, heads, length, depth = value.dims
    assert isinstance(heads, int)
    assert isinstance(depth, int)
    return reshaped(transposed(value, _HEADS_SECOND), (batch, length, heads * depth))


def can_attend(query: Value, key: Value, value: Value) -> bool:
    """Whether they have the same heads, with known depths, and show no sign of a broadcast batch."""
    dims = [each.dims for each in (query, key, value)]
    known = all(isinstance(dim, int) and dim > 0 for each in dims for dim in each[1::2])
    return known and all(each[1] == dims[0][1] and _may_equal(each[0], dims[0][0]) for each in dims)


def _may_equal(first: Dim, second: Dim) -> bool:
    """Two unknown extents that turn out to differ are an error in ATTENTION, never a wrong result."""
    return first == second or (isinstance(first, Unknown) and isinstance(second, Unknown))


def attention(node: Node) -> Value | None:
    if node.kind != "BATCH_MATMUL" or node["adj_x"] or node["adj_y"] or not node.types[0].kind.is_float:
        return None
    weights, value = node.operands
    softmax, rank = _unguarded(weights).made_by("SOFTMAX"), weights.type.rank
    if not softmax or rank not in (3, 4) or softmax["axis"] not in (-1, rank - 1) or weights.uses > 1:
        return None
    scores = _scores(softmax.source, softmax["beta"], _MAX_STEPS)
    if not scores or any(each.type.rank != rank for each in (*scores.product.operands, value)):
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, scores.product.operands)
    if not scores.product["adj_y"]:
        key = transposed(key, (*range(rank - 2), rank - 1, rank - 2))
    mask, scale = _mask(scores), scores.scale * query_scale * key_scale
    if rank == 3:  # The heads are part of the batch.
        query, key, value = (expanded(each, 1) for each in (query, key, value))
        mask = mask and expanded(with_rank(mask, 3), 1)
    query, key, value = map(_with_known_heads, (query, key, value))
    if not can_attend(query, key, value) or not math.isfinite(scale):
        return None
    if mask:
        pairs = zip(with_rank(mask, 4).dims, (*query.dims[:3], key.dims[2]), strict=True)
        if any(dim == 1 and own != 1 and isinstance(own, int) for own, dim in pairs):
            return None
    result = attend(query, key, value, mask, scale, causal=False)
    return result if rank == 4 else reshaped(result, (result.dims[0], *result.dims[2:]))


def _with_known_heads(value: Value) -> Value:
    """For heads that were split off as -1, beside a batch and a length that were read from another tensor.

    Should those turn out to differ from the rows' own, the reshaping is an error, never a wrong result.
    """
    if isinstance(value.dims[1], int) or not (split := transposed(value, _HEADS_SECOND).made_by("RESHAPE")):
        return value
    (batch, _, length, depth), rows = value.dims, split.source
    heads = exact_quotient(rows.dims[2], depth) if rows.type.rank == 3 else None
    if not isinstance(heads, int) or not all(map(value.builder.can_read, (batch, length, depth))):
        return value
    shape = value.builder.vector((batch, length, heads, depth))
    return transposed(rows.apply("RESHAPE", shape=shape), _HEADS_SECOND)


def _unguarded(weights: Value) -> Value:
    """Without the step that turns the NaNs of a wholly masked row into zeros, which ATTENTION does too."""
    if node := weights.made_by("SELECT"):
        condition, zero, kept = node.operands
        test = condition.made_by("NOT_EQUAL")
        if test and test.operands == [kept, kept] and scalar(zero, kept) == 0:
            return kept
    return weights


def _scores(value: Value, scale: float, steps: int) -> _Scores | None:
    """Reads `scale * value` as scores."""
    if (product := value.made_by("BATCH_MATMUL")) and not product["adj_x"]:
        return _Scores(product, scale)
    if not steps or value.uses > 1:
        return None
    if scaled := scaling(value.node):
        return _scores(scaled[0], scale * scaled[1], steps - 1) if scaled[1] > 0 else None
    node = value.made_by("ADD", "SELECT")
    for inner, other in (node.operands[-2:], node.operands[:-3:-1]) if node else ():
        assert node
        number = scalar(other, inner)
        adds = node.kind == "ADD" or (number is not None and number * min(scale, 1) <= _SWAMPING)
        if adds and (scores := _scores(inner, scale, steps - 1)):
            mask = other if node.kind == "ADD" else node
            return replace(scores, masks=(*scores.masks, (mask, scale)))
    return None


def _mask(scores: _Scores) -> Value | None:
    total = None
    for mask, factor in scores.masks:
        if isinstance(mask, Node):
            condition, *choices = mask.operands
            mask = condition.select(*(each if each.array is not None else each.like(0) for each in choices))
        if mask.array is None or mask.array.any():
            term = mask if factor == 1 else mask * factor
            total = total + term if total else term
    return total


def _unscaled(value: Value) -> tuple[Value, float]:
    if scaled := scaling(value.node):
        return scaled
    if (node := value.made_by("TRANSPOSE")) and (scaled := scaling(node.source.node)):
        return transposed(scaled[0], node["perm"]), scaled[1]
    return value, 1.0
