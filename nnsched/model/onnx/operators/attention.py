"""The Attention operator."""

import math
from functools import reduce

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.optimize.attention import HEADS_SECOND, attend, can_attend, with_known_heads
from nnsched.model.optimize.extents import exact_quotient, product
from nnsched.model.optimize.movement import cast, expanded, extent, joined, reshaped, transposed, with_rank
from nnsched.model.optimize.values import Value

LONGEST = 2**30
"""No tensor has more keys, and a position plus this still fits 32 bits."""


def _attention(op: Operator) -> list[Value] | None:
    """The output of the scores and mixed types are left to the function body."""
    counts = op["q_num_heads"], op["kv_num_heads"], op["kv_num_heads"]
    query, key, value = (_by_head(op.input(at), heads) for at, heads in enumerate(counts))
    mask, past, lengths = op.optional(3), op.optional(4), op.optional(6)
    if not (query and key and value and can_attend(query, key, value)) or key.kind is not value.kind:
        return None
    if (
        op["softcap"] < 0
        or op.wants(3)
        or (past and lengths)
        or (mask and mask.kind not in (Kind.BOOL, key.kind))
    ):
        return None
    _ = op["qk_matmul_output_mode"], op["softmax_precision"]  # The softmax is in float32 at least.
    if past or op.optional(5):
        key, value = joined([op.input(4), key], 2), joined([op.input(5), value], 2)
    if mask and mask.kind is Kind.BOOL:
        mask = mask.select(query.like(0), -math.inf)
    if mask and op.version >= 24:
        mask = widened_mask(mask, key)
    scale = op["scale"] if op["scale"] is not None else op.extents(query, "depth", slice(3, 4))[0] ** -0.5
    causal = bool(op["is_causal"]) and not (past or lengths)
    result = attend(
        query, key, value, mask, _spans(op, query), scale=scale, causal=causal, softcap=op["softcap"]
    )
    return [merged_heads(result) if op.input().rank == 3 else result, key, value]


def widened_mask(mask: Value, key: Value) -> Value:
    """It excludes the keys beyond its end."""
    if not mask.rank or mask.dims[-1] == key.dims[2]:
        return mask
    last = mask.builder.constant([[0, 0]] * (mask.rank - 1) + [[0, 1]])
    margins = last * (extent(key, 2) - extent(mask, -1))
    return mask.apply("PAD_V2", paddings=margins, pad_value=mask.like(-math.inf))


def merged_heads(x: Value) -> Value:
    """From [batch, heads, length, depth] to [batch, length, heads * depth]."""
    batch, heads, length, depth = x.dims
    return reshaped(transposed(x, HEADS_SECOND), (batch, length, product((heads, depth))))


def spans_of(starts: Value | None, stops: Value) -> Value:
    """ATTENTION's spans, from integers that broadcast to [batch, queries]."""
    starts = starts or stops.like(0)
    pairs = expanded(starts, -1) * [1, 0] + expanded(stops, -1) * [0, 1]
    return cast(with_rank(pairs, 3), Kind.INT32)


def _spans(op: Operator, query: Value) -> Value | None:
    """What the lengths, the windows, and causality after a cache let each query see."""
    past, lengths, places, stops = op.optional(4), op.optional(6), positions(extent(query, 2)), []
    if past:
        places += extent(past, 2)
    elif lengths:
        stops.append(expanded(lengths, 1))
        places += stops[0] - extent(query, 2)
    left, right = (_window(op, f"{side}_window_size") for side in ("left", "right"))
    if op["is_causal"] and (past or lengths):
        right = 0
    stops += [] if right is None else [places + (right + 1)]
    if left is None and not stops:
        return None
    least = reduce(lambda a, b: a.apply("MINIMUM", b), stops or [places.like(LONGEST)])
    return spans_of(None if left is None else places - left, least)


def _window(op: Operator, name: str) -> int | None:
    if op[name] in (None, -1):
        return None
    require(op[name] >= 0, f"its {name} must be -1 or more, but is {op[name]}")
    return int(min(op[name], LONGEST))


def _by_head(x: Value, heads: int | None) -> Value | None:
    if x.rank == 4:
        return with_known_heads(x)
    batch, length, width = x.dims
    depth = exact_quotient(width, heads or 0)
    return transposed(reshaped(x, (batch, length, heads, depth)), HEADS_SECOND) if heads and depth else None


CONVERTERS: dict[str, Converter] = {"Attention": _attention}
