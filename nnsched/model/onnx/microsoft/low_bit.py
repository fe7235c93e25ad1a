"""ONNX Runtime's own operators on weights that are quantised in blocks."""

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Kind
from nnsched.model.onnx.blockwise import dequantized_matrix, real_matrix, rows_of_matrix
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.microsoft.schema import INT, Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.products import product
from nnsched.model.onnx.quantized import dequantized
from nnsched.model.onnx.tensors import WIDENED
from nnsched.model.optimize.movement import cast, expanded, extent, reshaped, transposed
from nnsched.model.optimize.values import Value
from nnsched.ops.families.blockwise import unpacked
from nnsched.ops.numeric import normalized_axis

_EIGHT_BIT_INPUT = 4
"""The accuracy level that lets the input be rounded. Lower ones are computed in float32."""


def _bits(op: Operator) -> int:
    support(op["bits"] in (2, 4, 8), f"{op.schema.name} with {op['bits']} bits")
    require((op["block_size"] or 0) > 0, f"block_size must be positive, not {op['block_size']}")
    return int(op["bits"])


def _codes(op: Operator, value: Value, count: int | None = None) -> Value:
    """A byte for each of the codes that are packed along the last axis."""
    support(value.array is not None, f"{op.schema.name} whose packed operand is not a constant")
    assert value.array is not None
    return value.like(unpacked(value.array, op["bits"])[..., :count])


def _product(op: Operator) -> Value:
    bits, size, depth, columns = _bits(op), op["block_size"], op["K"], op["N"]
    require(min(depth or 0, columns or 0) > 0, f"K and N must be positive, not {depth} and {columns}")
    x, zeros, groups, bias = op.input(), op.optional(3), op.optional(4), op.optional(5)
    support(0 not in op.input(1).dims, "MatMulNBits with empty weights")
    data, scales = (reshaped(op.input(at), (columns, -1)) for at in (1, 2))
    zeros = zeros and reshaped(zeros, (columns, -1))
    if zeros and not zeros.kind.is_float:
        zeros = _codes(op, zeros, -(-depth // size))
    rounds = op["accuracy_level"] == _EIGHT_BIT_INPUT
    if groups and not (groups.array is not None and _are_in_order(groups.array.reshape(-1), size)):
        groups = reshaped(groups, (-1,)).apply("SLICE", begin=(0,), size=(depth,))
        middle = cast(zeros, x.kind).apply("GATHER", groups, axis=1) if zeros else 1 << bits - 1
        weights = (cast(_codes(op, data, depth), x.kind) - middle) * scales.apply("GATHER", groups, axis=1)
        sums = product(x, transposed(weights, (1, 0)))
        return sums + bias if bias else sums
    attrs = {"depth": depth, "bits": bits, "block_size": size, "round_input": rounds}
    return x.apply("BLOCKWISE_FULLY_CONNECTED", data, scales, zeros, bias, **attrs)


def _are_in_order(groups: Array, size: int) -> bool:
    return np.array_equal(groups, np.arange(len(groups)) // size)


def _table(op: Operator) -> Value:
    data, scales, zeros, bits, size = op.input(), op.input(2), op.optional(3), _bits(op), op["block_size"]
    axis, stored = normalized_axis(op["quantize_axis"], data.rank), op.scope.stored(op.node.input[0])
    if not (stored and stored.data_type in WIDENED):
        require(data.kind is Kind.UINT8, f"its data must be of int4, uint4 or uint8, not {data.kind}")
        zeros = zeros and _codes(op, zeros, op.extents(scales, "scales")[-1])
        if (data.rank, axis) == (2, 1):
            depth = op.extents(data, "data")[1] * 8 // bits
            return real_matrix(data, scales, zeros, depth=depth, bits=bits, block_size=size)
        data, zeros = (
            _codes(op, data),
            zeros or data.like(np.full(op.extents(scales, "scales"), 1 << bits - 1)),
        )
    operands = data, scales, zeros, axis, size
    return dequantized_matrix(*operands) or cast(dequantized(*operands), scales.kind)


def _gather(op: Operator) -> Value:
    """An index that is out of range gives zeros."""
    table, given = _table(op), op.input(1)
    axis = normalized_axis(op["gather_axis"], table.rank)
    count = cast(extent(table, axis), given.kind)
    wanted = given.test("LESS", 0).select(given + count, given)
    indices = wanted.apply("MAXIMUM", 0).apply("MINIMUM", count - 1)
    rows = (axis == 0 and rows_of_matrix(table, indices)) or table.apply("GATHER", indices, axis=axis)
    found = expanded(indices.test("EQUAL", wanted), *range(given.rank, given.rank + table.rank - axis - 1))
    return found.select(rows, 0)


DEFINITIONS = (
    Definition(
        "MatMulNBits",
        _product,
        "A B:Q scales zero_points:Z? g_idx:I? bias?",
        "Y",
        {"K": INT, "N": INT, "block_size": INT, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0},
    ),
    Definition(
        "GatherBlockQuantized",
        _gather,
        "data:Q indices:I scales zero_points:Q?",
        "output",
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
)
