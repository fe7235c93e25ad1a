"""The Attention operator."""

import math

from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.optimize.attention import attend, can_attend
from nnsched.model.optimize.extents import exact_quotient, product
from nnsched.model.optimize.movement import reshaped, transposed
from nnsched.model.optimize.values import Value


def _attention(op: Operator) -> Value | None:
    """Caches, shared heads, windows and the like are left to the function body."""
    plain = {"scale", "is_causal", "q_num_heads", "kv_num_heads"}
    special = any(op.node.input[4:]) or any(op.node.output[1:])
    if special or not all(op.is_default(each.name) for each in op.node.attribute if each.name not in plain):
        return None
    counts = op["q_num_heads"], op["kv_num_heads"], op["kv_num_heads"]
    query, key, value = (_by_head(op.input(at), heads) for at, heads in enumerate(counts))
    mask = op.optional(3)
    if not (query and key and value and can_attend(query, key, value)) or key.kind is not value.kind:
        return None
    if mask and mask.kind is Kind.BOOL:
        mask = mask.select(query.like(0), -math.inf)
    # A mask that is shorter than the keys is padded, not broadcast.
    if mask and (
        mask.kind is not query.kind or (isinstance(mask.dims[-1], int) and mask.dims[-1] != key.dims[2])
    ):
        return None
    scale = op["scale"] if op["scale"] is not None else op.extents(query, "depth", slice(3, 4))[0] ** -0.5
    result = attend(query, key, value, mask, scale, bool(op["is_causal"]))
    if op.input().rank == 4:
        return result
    batch, heads, length, depth = result.dims
    return reshaped(transposed(result, (0, 2, 1, 3)), (batch, length, product((heads, depth))))


def _by_head(x: Value, heads: int | None) -> Value | None:
    if x.rank == 4:
        return x
    batch, length, width = x.dims
    depth = exact_quotient(width, heads or 0)
    return transposed(reshaped(x, (batch, length, heads, depth)), (0, 2, 1, 3)) if heads and depth else None


CONVERTERS: dict[str, Converter] = {"Attention": _attention}
