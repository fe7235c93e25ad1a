"""Matrices that are quantised in blocks. They stay so if only products and look-ups read them."""

import numpy as np

from nnsched.graph.types import Kind, TensorType
from nnsched.model.optimize.movement import transposed
from nnsched.model.optimize.values import Node, Value
from nnsched.ops.families.blockwise import middle_code, packed
from nnsched.ops.numeric import normalized_axis

_HALF_BYTES = {Kind.UINT8: (0, 15), Kind.INT8: (-8, 7)}


def real_matrix(data: Value, scales: Value, zeros: Value | None, **attrs: int) -> Value:
    """All its rows. It is not folded yet, so that its readers can still find the codes."""
    types = (TensorType(scales.kind, None),)
    node = Node("BLOCKWISE_GATHER", (None, data, scales, zeros), attrs, types, data.builder.origin)
    return data.builder.add(node, fold=False)[0]


def dequantized_matrix(
    codes: Value, scales: Value, zeros: Value | None, axis: int, size: int
) -> Value | None:
    """For a constant matrix with a byte for each code, whose zero point is 0 unless one is given."""
    are_constant = all(each.array is not None and each.rank == 2 for each in (codes, scales, zeros) if each)
    if codes.array is None or not are_constant or not codes.array.size or codes.kind not in _HALF_BYTES:
        return None
    if scales.kind not in (Kind.FLOAT32, Kind.FLOAT16) or size <= 0:
        return None
    order, (low, high) = (0, 1) if normalized_axis(axis, 2) else (1, 0), _HALF_BYTES[codes.kind]
    bits = 4 if low <= codes.array.min() and codes.array.max() <= high else 8
    data = codes.builder.constant(packed(codes.array.transpose(order), bits), codes.kind)
    if codes.kind is Kind.UINT8:
        zeros = zeros or codes.like(np.zeros(scales.type.extents, np.uint8))
    if zeros and zeros.array is not None and (zeros.array == middle_code(codes.kind.dtype, bits)).all():
        zeros = None
    coding = transposed(scales, order), zeros and transposed(zeros, order)
    matrix = real_matrix(data, *coding, depth=codes.array.shape[order[1]], bits=bits, block_size=size)
    return transposed(matrix, order)


def _whole_matrix(value: Value) -> Node | None:
    node = value.made_by("BLOCKWISE_GATHER")
    return node if node and node.inputs[0] is None else None


def times_matrix(x: Value, y: Value) -> Value | None:
    """The product, if the blocks of `y` run down its columns."""
    turn = y.made_by("TRANSPOSE")
    if not turn or turn["perm"] != (1, 0) or x.kind is not y.kind or not (node := _whole_matrix(turn.source)):
        return None
    return x.apply("BLOCKWISE_FULLY_CONNECTED", *node.inputs[1:], **node.attrs)


def rows_of_matrix(table: Value, indices: Value) -> Value | None:
    """The look-up, if the blocks of the table run along its rows."""
    node = _whole_matrix(table)
    return node.redone(indices) if node else None
