"""MultiHeadAttention, and the older operators that also make the queries, keys and values."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.microsoft.schema import INT, INTS, Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.attention import LONGEST, merged_heads, spans_of
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.onnx.operators.hybrid import real_input
from nnsched.model.onnx.operators.products import product
from nnsched.model.onnx.operators.rotary import split_heads
from nnsched.model.onnx.quantized import dequantized
from nnsched.model.optimize.attention import HEADS_SECOND, attend
from nnsched.model.optimize.movement import cast, expanded, extent, joined, picked, sliced, transposed
from nnsched.model.optimize.values import Value


def _by_head(op: Operator, x: Value) -> Value:
    return transposed(split_heads(op, x, op["num_heads"]), HEADS_SECOND)


def _attended(
    op: Operator, query: Value, key: Value, value: Value, mask: Value | None, held: Value | None
) -> Value:
    """`held` is how many of the keys are from the past. A lone query is never causal."""
    added, penalty, spans = op.argument("attention_bias"), op["mask_filter_value"], None
    if mask:
        penalties = _seen(mask, query, key).select(query.like(0), penalty)
        added = added + penalties if added else penalties
    if op["unidirectional"]:
        count = extent(query, 2)
        first = count.test("EQUAL", 1).select(LONGEST, (held or count.like(0)) + 1)
        spans = spans_of(None, positions(count) + first)
    scale = op["scale"] or op.extents(query, "depth", slice(3, 4))[0] ** -0.5
    return merged_heads(attend(query, key, value, added, spans, scale=scale))


def _seen(mask: Value, query: Value, key: Value) -> Value:
    """A list has where the keys of each batch end, and then perhaps where they start."""
    support(mask.rank <= 3, "attention with a mask of more than three axes")
    if mask.rank > 1:
        return expanded(mask.test("GREATER", 0), *range(1, 5 - mask.rank))
    count, columns = extent(query, 0), positions(extent(key, 2))
    has_starts = cast(extent(mask, 0).test("EQUAL", count * 2), Kind.INT64)
    ends, starts = (
        expanded(cast(mask, Kind.INT64).apply("GATHER", each), 1, 2, 3)
        for each in (positions(count), positions(count) + count * has_starts)
    )
    return columns.test("LESS", ends).apply("LOGICAL_AND", columns.test("GREATER_EQUAL", starts * has_starts))


def _thirds(widths: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def _multi_head(op: Operator) -> list[Value]:
    """Keys and values that have their heads second were made earlier, and take no bias."""
    support(
        op.input().rank == 3 and op.optional(1) and op.optional(2), "MultiHeadAttention with packed inputs"
    )
    support(not op.optional(8) and not op.optional(9), "MultiHeadAttention with a shared buffer for its past")
    parts, bias = [op.input(at) for at in range(3)], op.optional(3)
    if bias:
        widths = [op.extents(x, "depth", slice(-1, None))[0] for x in parts]
        pairs = zip(parts, _thirds(widths), strict=True)
        parts = [x + sliced(bias, {0: columns}) if x.rank == 3 else x for x, columns in pairs]
    query, key, value = (x if x.rank == 4 else _by_head(op, x) for x in parts)
    held = None
    if op.optional(6) or op.optional(7):
        key, value, held = (
            joined([op.input(6), key], 2),
            joined([op.input(7), value], 2),
            extent(op.input(6), 2),
        )
    return [_attended(op, query, key, value, op.optional(4), held), key, value]


def _self_attention(op: Operator, layer: Callable[[slice], Value]) -> list[Value]:
    """`layer` gives some columns of the product with the weights. The past has the keys above the values."""
    (width,), bias, past = (
        op.extents(op.input(1), "weights", slice(1, 2)),
        op.optional(2),
        op.argument("past"),
    )
    widths = op["qkv_hidden_sizes"] or [width // 3] * 3
    fits = len(widths) == 3 and min(widths) > 0 and sum(widths) == width
    require(fits, f"{width} columns of weights do not make queries, keys and values of {widths}")
    query, key, value = (
        _by_head(op, layer(each) + sliced(bias, {0: each}) if bias else layer(each))
        for each in _thirds(widths)
    )
    presents = []
    if past or op.wants(1):
        new = joined([expanded(key, 0), expanded(value, 0)], 0)
        presents.append(joined([past, new], 3) if past else new)
    if past:
        key, value = (picked(presents[0], 0, at) for at in range(2))
    return [_attended(op, query, key, value, op.argument("mask_index"), past and extent(past, 3)), *presents]


def _attention(op: Operator) -> list[Value]:
    support(not op.optional(6), "Attention with a shared buffer for its past")
    return _self_attention(op, lambda columns: product(op.input(), sliced(op.input(1), {1: columns})))


def _quantized_attention(op: Operator) -> list[Value]:
    x, scale, zero = real_input(op, 0, 3, 6), op.input(4), op.optional(7)

    def layer(columns: slice) -> Value:
        def own(each: Value) -> Value:
            return each if each.dims in ((), (1,)) else sliced(each, {-1: columns})

        return cast(product(x, dequantized(own(op.input(1)), own(scale), zero and own(zero), -1)), scale.kind)

    return _self_attention(op, layer)


_SHARED = {"num_heads": INT, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_OLDER = {**_SHARED, "do_rotary": 0, "past_present_share_buffer": 0}
DEFINITIONS = (
    Definition(
        "MultiHeadAttention",
        _multi_head,
        "query key? value? bias? key_padding_mask:M? attention_bias? past_key? past_value? "
        "past_sequence_length:M? cache_indirection:M?",
        "output present_key? present_value? qk?",
        _SHARED,
    ),
    Definition(
        "Attention",
        _attention,
        "input weights bias? mask_index:M? past? attention_bias? past_sequence_length:M?",
        "output present?",
        {**_OLDER, "qkv_hidden_sizes": INTS, "rotary_embedding_dim": 0},
    ),
    Definition(
        "QAttention",
        _quantized_attention,
        "input:P weight:Q bias input_scale weight_scale mask_index:M? "
        "input_zero_point:P? weight_zero_point:Q? past?",
        "output present?",
        _OLDER,
    ),
)
