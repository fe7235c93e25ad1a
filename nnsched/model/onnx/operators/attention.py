"""The Attention operator."""

import math

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.optimize.attention import attend, can_attend
from nnsched.model.optimize.extents import exact_quotient, product
from nnsched.model.optimize.movement import expanded, extent, joined, reshaped, transposed
from nnsched.model.optimize.values import Value


def _attention(op: Operator) -> list[Value] | None:
    """Capped scores, the output of the scores and mixed types are left to the function body."""
    counts = op["q_num_heads"], op["kv_num_heads"], op["kv_num_heads"]
    query, key, value = (_by_head(op.input(at), heads) for at, heads in enumerate(counts))
    mask, past, lengths = op.optional(3), op.optional(4), op.optional(6)
    if not (query and key and value and can_attend(query, key, value)) or key.kind is not value.kind:
        return None
    if (
        op["softcap"]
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
    if mask and op.version >= 24 and mask.rank and mask.dims[-1] != key.dims[2]:
        last = op.builder.constant([[0, 0]] * (mask.rank - 1) + [[0, 1]])
        margins = last * (extent(key, 2) - extent(mask, -1))
        mask = mask.apply("PAD_V2", paddings=margins, pad_value=mask.like(-math.inf))
    for hidden in _hidden(op, query, key):
        mask = hidden.select(-math.inf, mask or query.like(0))
    scale = op["scale"] if op["scale"] is not None else op.extents(query, "depth", slice(3, 4))[0] ** -0.5
    result = attend(
        query, key, value, mask, scale=scale, causal=bool(op["is_causal"]) and not (past or lengths)
    )
    if op.input().rank == 3:
        batch, heads, length, depth = result.dims
        result = reshaped(transposed(result, (0, 2, 1, 3)), (batch, length, product((heads, depth))))
    return [result, key, value]


def _hidden(op: Operator, query: Value, key: Value) -> list[Value]:
    """Where the lengths, the windows, and causality after a cache each keep a key from a query."""
    past, lengths, hidden = op.optional(4), op.optional(6), []
    rows, columns = expanded(positions(extent(query, 2)), 1), positions(extent(key, 2))
    if past:
        rows += extent(past, 2)
    elif lengths:
        ends = expanded(lengths, 1, 2, 3)
        rows += ends - extent(query, 2)
        hidden.append(columns.test("GREATER_EQUAL", ends))
    if op["is_causal"] and (past or lengths):
        hidden.append(columns.test("GREATER", rows))
    for name, distance in ("left_window_size", rows - columns), ("right_window_size", columns - rows):
        if op[name] not in (None, -1):
            require(op[name] >= 0, f"its {name} must be -1 or more, but is {op[name]}")
            hidden.append(distance.test("GREATER", op[name]))
    return hidden


def _by_head(x: Value, heads: int | None) -> Value | None:
    if x.rank == 4:
        return x
    batch, length, width = x.dims
    depth = exact_quotient(width, heads or 0)
    return transposed(reshaped(x, (batch, length, heads, depth)), (0, 2, 1, 3)) if heads and depth else None


CONVERTERS: dict[str, Converter] = {"Attention": _attention}
