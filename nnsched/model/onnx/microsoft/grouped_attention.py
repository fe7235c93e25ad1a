"""GroupQueryAttention, which is a decoder's whole attention: rotary embedding, cache and causality."""

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.microsoft.schema import FLOAT, INT, Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.attention import LONGEST, merged_heads, spans_of, widened_mask
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.onnx.operators.rotary import split_heads
from nnsched.model.optimize.attention import HEADS_SECOND, attend
from nnsched.model.optimize.movement import (
    cast,
    expanded,
    extent,
    reshaped,
    reshaped_by,
    sliced,
    transposed,
)
from nnsched.model.optimize.rotary import for_each_channel, rotated
from nnsched.model.optimize.values import Value

_REFUSED = "head_sink k_scale v_scale q_norm_weight k_norm_weight query_seqlens"


def _projections(op: Operator) -> list[Value]:
    """The query, key and value, each as [batch, length, heads, depth]."""
    heads, key_heads = op["num_heads"] or 0, op["kv_num_heads"] or 0
    require(
        0 < key_heads <= heads and heads % key_heads == 0, f"{heads} heads cannot share {key_heads} key heads"
    )
    if op.optional(1) or op.optional(2):
        return [
            split_heads(op, op.input(at), count) for at, count in enumerate((heads, key_heads, key_heads))
        ]
    packed, values = split_heads(op, op.input(), heads + 2 * key_heads), heads + key_heads
    return [sliced(packed, {2: each}) for each in (slice(heads), slice(heads, values), slice(values, None))]


def _grouped_attention(op: Operator) -> list[Value]:
    for name in _REFUSED.split():
        support(not op.argument(name), f"GroupQueryAttention with {name}")
    support(op["smooth_softmax"] != 1, "GroupQueryAttention with smooth_softmax")
    query, key, value = _projections(op)
    count, total = extent(query, 1), cast(reshaped(op.input(6), ()), Kind.INT64)
    lengths = cast(reshaped_by(op.input(5), (-1, 1)), Kind.INT64) + 1
    earlier = (lengths - count).apply("MAXIMUM", 0)  # A prompt may be padded on the right.
    places = earlier + positions(count)
    if op["do_rotary"]:
        query, key = _with_rotation(op, query, key, _given_places(op, count, total) or places)
    query, key, value = (transposed(each, HEADS_SECOND) for each in (query, key, value))
    bias, spans = op.argument("attention_bias"), _spans(op, places, lengths)
    if op.optional(3) or op.optional(4):
        starts = cast(reshaped_by(earlier, (-1,)), Kind.INT32)
        key, value = (
            op.input(at).apply("APPEND_ROWS", new, starts, length=total) for at, new in ((3, key), (4, value))
        )
        bias = bias and widened_mask(bias, key)
    scale = op["scale"] or op.extents(query, "depth", slice(3, 4))[0] ** -0.5
    result = attend(query, key, value, bias, spans, scale=scale, softcap=max(op["softcap"], 0.0))
    return [merged_heads(result), key, value]


def _spans(op: Operator, places: Value, lengths: Value) -> Value:
    """The window counts the query's own key."""
    window, causal = op["local_window_size"], op["causal"]
    require(causal or window < 0, "a local window must be causal")
    stops = (places + 1).apply("MINIMUM", lengths) if causal else lengths
    return spans_of(places + (1 - min(window, LONGEST)) if window >= 0 else None, stops)


def _given_places(op: Operator, count: Value, total: Value) -> Value | None:
    """A prompt counts on from the very first of them."""
    if not (given := op.argument("position_ids")):
        return None
    first = sliced(given, {0: slice(1), 1: slice(1)})
    return total.test("EQUAL", count).select(first + positions(count), given)


def _with_rotation(op: Operator, query: Value, key: Value, places: Value) -> tuple[Value, Value]:
    interleaved = bool(op["rotary_interleaved"])
    cos, sin = (
        expanded(for_each_channel(op.input(at).apply("GATHER", places), interleaved), 2) for at in (7, 8)
    )
    return rotated(query, cos, sin, interleaved), rotated(key, cos, sin, interleaved)


DEFINITIONS = (
    Definition(
        "GroupQueryAttention",
        _grouped_attention,
        "query key? value? past_key? past_value? seqlens_k:M total_sequence_length:M cos_cache? sin_cache? "
        f"position_ids:P? attention_bias? {_REFUSED.replace(' ', '? ')}?",
        "output present_key? present_value? output_qk?",
        {
            "num_heads": INT,
            "kv_num_heads": INT,
            "scale": 0.0,
            "softcap": 0.0,
            "causal": 1,
            "local_window_size": -1,
            "do_rotary": 0,
            "rotary_interleaved": 0,
            "smooth_softmax": -1,
            "qk_output": 0,
            "sliding_window_cache": 0,
            "kv_cache_bit_width": 0,
            "k_quant_type": "NONE",
            "v_quant_type": "NONE",
            "qk_norm_epsilon": 1e-6,
            "q_norm_epsilon": FLOAT,
            "k_norm_epsilon": FLOAT,
        },
    ),
)
