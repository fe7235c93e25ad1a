"""Recognises scaled dot-product attention, however its heads were split and its scores masked."""

from dataclasses import dataclass, replace
from typing import Any

from nnsched.model.optimize.extents import Dim, broadcast, exact_quotient, product
from nnsched.model.optimize.formulas import scalar, scaling
from nnsched.model.optimize.movement import (
    RESHAPES,
    expanded,
    reshaped,
    squeezed,
    transposed,
    try_reshaped,
    with_rank,
)
from nnsched.model.optimize.values import Node, Value
from nnsched.ops.families.transformer import EXCLUDING

_MAX_STEPS = 8
HEADS_SECOND = (0, 2, 1, 3)


@dataclass(frozen=True, slots=True)
class _Scores:
    """`scale * product` under any cap, plus what the steps would make of a product of zero."""

    product: Node
    scale: float
    steps: tuple[tuple[Node, Value], ...] = ()
    """In order, each scaling, addition or selection, with the input by which the scores enter it."""
    softcap: float = 0.0


def attend(
    query: Value, key: Value, value: Value, mask: Value | None, spans: Value | None = None, **attrs: Any
) -> Value:
    """Takes and gives [batch, heads, length, depth]. The reordering cancels against the model's own."""
    key, value = _unshared(query, key, value) or (key, value)
    heads, key_heads = query.dims[1], key.dims[1]
    attrs |= {"heads": heads, "key_heads": None if key_heads == heads else key_heads}
    result = query.builder.apply("ATTENTION", *map(_as_stored, (query, key, value)), mask, spans, **attrs)
    return transposed(reshaped(result, (*result.dims[:2], heads, value.dims[3])), HEADS_SECOND)


def _as_stored(value: Value) -> Value:
    """In whichever of ATTENTION's two layouts takes no moving."""
    if value.type.rank != 4 or not isinstance(product(value.dims[1::2]), int):
        return value
    batch, heads, length, depth = value.dims
    if value.made_by("CONCATENATION", "APPEND_ROWS"):
        return value  # A cache must be read as it is, if it is to grow in place.
    if heads == 1:
        return squeezed(value, 1)
    if not value.made_by("TRANSPOSE"):
        return value
    return reshaped(transposed(value, HEADS_SECOND), (batch, length, product((heads, depth))))


def _unshared(query: Value, key: Value, value: Value) -> tuple[Value, Value] | None:
    first, second = (_unrepeated(each, query.dims[0]) for each in (key, value))
    return (first, second) if first and second and first.dims[1] == second.dims[1] else None


def _unrepeated(value: Value, batch: Dim) -> Value | None:
    """The heads from before each was repeated for a group of the query's, which has this batch.

    PyTorch's newer exporter reads the batch and the length for that from other tensors. They equal the
    heads' own, unless those are 1, and then attention broadcasts them itself.
    """
    merging = value.made_by(*RESHAPES)
    if not merging or not (repeating := merging.source.made_by("BROADCAST_TO", "TILE")):
        return None
    before, after = repeating.source.known_dims, merging.source.known_dims
    if not before or not after or len(before) != 5 or len(after) != 5 or not isinstance(after[1], int):
        return None
    if (before[1], before[2], before[4]) != (after[1], 1, after[4]):
        return None
    fits = value.dims[1::2] == (product(after[1:3]), after[4])
    rows = _stretch(before[0], value.dims[0]), _stretch(before[3], value.dims[2])
    keeps_batch = before[0] == after[0] or _stretch(batch, value.dims[0]) == batch
    return squeezed(repeating.source, 2) if fits and rows == after[::3] and keeps_batch else None


def _stretch(first: Dim, second: Dim) -> Dim | None:
    """What two open extents broadcast to."""
    if isinstance(first, int) or isinstance(second, int):
        return first if first == second else None
    return broadcast((first,), (second,))[0]


def can_attend(query: Value, key: Value, value: Value) -> bool:
    """Whether heads and depths are known, and the key and value have the same heads."""
    known = all(isinstance(dim, int) and dim > 0 for each in (query, key, value) for dim in each.dims[1::2])
    return known and key.dims[1] == value.dims[1] and exact_quotient(query.dims[1], key.dims[1]) is not None


def _revisited(node: Node) -> Value:
    """Transpositions may have sunk as far as its inputs, or have cancelled and laid repeated heads bare."""
    query, *pair = node.operands[:3]
    heads = node["key_heads"] or node["heads"]
    key, value = (_by_head(each, heads) for each in pair)
    if key and value and (unshared := _unshared(query, key, value)):
        return node.redone(*map(_as_stored, (query, *unshared)), key_heads=unshared[0].dims[1])
    return node.redone(*map(_as_stored, (query, *pair)))


def _by_head(value: Value, heads: int | Value) -> Value | None:
    if value.type.rank != 3 or not isinstance(heads, int):
        return value if value.type.rank == 4 else None
    depth = exact_quotient(value.dims[2], heads)
    split = try_reshaped(value, (*value.dims[:2], heads, depth)) if depth else None
    return split and transposed(split, HEADS_SECOND)


def attention(node: Node) -> Value | None:
    if node.kind == "ATTENTION":
        return _revisited(node)
    if node.kind != "BATCH_MATMUL" or node["adj_x"] or node["adj_y"] or not node.types[0].kind.is_float:
        return None
    weights, value = node.operands
    unguarded, rank = _unguarded(weights), weights.type.rank
    softmax = unguarded.made_by("SOFTMAX")
    if not softmax or rank not in (3, 4) or softmax["axis"] not in (-1, rank - 1) or weights.uses > 1:
        return None
    scores = None if softmax.parameters else _scores(softmax.source, softmax["beta"], _MAX_STEPS)
    if not scores or any(each.type.rank != rank for each in (*scores.product.operands, value)):
        return None
    (query, query_scale), (key, key_scale) = map(_unscaled, scores.product.operands)
    if not scores.product["adj_y"]:
        key = transposed(key, (*range(rank - 2), rank - 1, rank - 2))
    mask, scale = _mask(scores), scores.scale * query_scale * key_scale
    # A softmax applies its beta to differences, which cannot overflow as a scaled mask could.
    if not 1e-30 < abs(scale) < 1e30 or (mask and softmax["beta"] != 1):
        return None
    if rank == 3:  # The heads are part of the batch.
        query, key, value = (expanded(each, 1) for each in (query, key, value))
        mask = mask and expanded(with_rank(mask, 3), 1)
    query, key, value = map(with_known_heads, (query, key, value))
    if not can_attend(query, key, value) or key.dims[1] not in (1, query.dims[1]):
        return None
    if mask and query.dims[1] == 1 and mask.dims[-3:-2] not in ((), (1,)):  # It may make more heads.
        return None
    result = attend(
        query, key, value, mask, scale=scale, softcap=scores.softcap, nan_to_zero=unguarded is not weights
    )
    return result if rank == 4 else reshaped(result, (result.dims[0], *result.dims[2:]))


def with_known_heads(value: Value) -> Value:
    """For heads that were split off as -1, beside a batch and a length that were read from another tensor.

    Should those turn out to differ from the rows' own, the reshaping is an error, never a wrong result.
    """
    if isinstance(value.dims[1], int) or not isinstance(depth := value.dims[3], int):
        return value
    split = source = transposed(value, HEADS_SECOND)
    while step := source.made_by("ROTARY_EMBEDDING", "RMS_NORMALIZATION", "LAYER_NORMALIZATION"):
        source = step.source
    node = source.made_by("RESHAPE")
    heads = exact_quotient(node.source.dims[2], depth) if node and node.source.type.rank == 3 else None
    if not isinstance(heads, int):
        return value
    return transposed(split.apply("RESHAPE", shape=(0, 0, heads, depth), copy_zeros=True), HEADS_SECOND)


def _unguarded(weights: Value) -> Value:
    """Without the step that turns NaNs into zeros, which exporters add for wholly masked rows."""
    if node := weights.made_by("SELECT"):
        condition, zero, kept = node.operands
        test = condition.made_by("NOT_EQUAL")
        if test and test.operands == [kept, kept] and scalar(zero, kept) == 0:
            return kept
    return weights


def _scores(value: Value, scale: float, steps: int) -> _Scores | None:
    """Reads `scale * value` as scores."""
    if (node := value.made_by("BATCH_MATMUL")) and not node["adj_x"]:
        return _Scores(node, scale)
    if not steps or value.uses > 1 or not (node := value.node):
        return None
    if node.kind == "TANH":
        inner_scores = _scores(node.source, scale, steps - 1) if scale > 0 else None
        if (
            not inner_scores
            or inner_scores.softcap
            or not all(scaling(each) for each, _ in inner_scores.steps)
        ):
            return None
        return _Scores(inner_scores.product, inner_scores.scale, softcap=scale)
    ways = []
    if scaled := scaling(node):
        ways = [scaled] if scaled[1] > 0 else []
    elif value.made_by("ADD", "SELECT"):
        for inner, other in node.operands[-2:], node.operands[:-3:-1]:
            number = scalar(other, inner)
            if node.kind == "ADD" or (number is not None and number * min(scale, 1) <= EXCLUDING):
                ways.append((inner, 1.0))
    for inner, factor in ways:
        if scores := _scores(inner, scale * factor, steps - 1):
            return replace(scores, steps=(*scores.steps, (node, inner)))
    return None


def _mask(scores: _Scores) -> Value | None:
    """The file's own steps make it, so a selection replaces earlier masks, and sums overflow alike."""
    mask = None
    for node, inner in scores.steps:
        at = node.operands.index(inner)
        if mask or node.kind == "SELECT":
            mask = node.redone(*node.inputs[:at], mask or inner.like(0))
        elif node.kind == "ADD":
            mask = node.operands[1 - at]
    if not mask or mask.array is None or mask.array.any():
        return mask
    dims = scores.steps[0][1].dims
    return None if broadcast(mask.dims, dims) == dims else mask


def _unscaled(value: Value) -> tuple[Value, float]:
    if scaled := scaling(value.node):
        return scaled
    if (node := value.made_by("TRANSPOSE")) and (scaled := scaling(node.source.node)):
        return transposed(scaled[0], node["perm"]), scaled[1]
    if (node := value.made_by(*RESHAPES)) and (scaled := scaling(node.source.node)):
        return node.redone(scaled[0]), scaled[1]
    return value, 1.0
