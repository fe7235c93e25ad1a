"""Operators that quantise, and those that compute on quantised integers."""

import numpy as np

from nnsched.graph.types import Kind
from nnsched.model.onnx.blockwise import dequantized_matrix
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.convolution import convolved
from nnsched.model.onnx.operators.products import product
from nnsched.model.onnx.quantized import aligned, dequantized, eight_bit_type, quantized
from nnsched.model.onnx.tensors import kind_of
from nnsched.model.optimize.movement import cast
from nnsched.model.optimize.values import Value


def _rounded(x: Value, scale: Value, zero: Value | None, kind: Kind, axis: int = 1, block: int = 0) -> Value:
    type_ = None if block else eight_bit_type(kind, scale, zero)
    if type_ and x.kind is Kind.FLOAT32 and x.array is None:
        return cast(quantized(x, type_), kind)
    steps = cast((cast(x, scale.kind) / aligned(scale, x, axis, block)).apply("ROUND"), Kind.FLOAT32)
    steps = steps + cast(aligned(zero, x, axis, block), Kind.FLOAT32) if zero else steps
    limits = np.iinfo(kind.dtype)
    return cast(steps.apply("MAXIMUM", limits.min).apply("MINIMUM", limits.max), kind)


def _quantize(op: Operator) -> Value:
    zero = op.optional(2)
    stated = op["output_dtype"]
    kind = kind_of(stated) if stated else zero.kind if zero else Kind.UINT8
    return _rounded(op.input(), op.input(1), zero, kind, op["axis"] or 0, op["block_size"] or 0)


def _dequantize(op: Operator) -> Value:
    scale, stated = op.input(1), op["output_dtype"]
    operands = op.input(), scale, op.optional(2), op["axis"] or 0, op["block_size"] or 0
    real = dequantized_matrix(*operands) or dequantized(*operands)
    return cast(real, kind_of(stated) if stated else scale.kind)


def _dynamic(op: Operator) -> list[Value]:
    x = op.input()
    low = x.reduced("REDUCE_MIN", range(x.rank)).apply("MINIMUM", 0)
    span = x.reduced("REDUCE_MAX", range(x.rank)).apply("MAXIMUM", 0) - low
    scale = span.test("EQUAL", 0).select(1, span / 255)
    zero = _rounded(-low, scale, None, Kind.UINT8)
    return [_rounded(x, scale, zero, Kind.UINT8), scale, zero]


def _centred(op: Operator, position: int, axis: int) -> Value:
    x, zero = cast(op.input(position), Kind.INT32), op.optional(position + 2)
    return x - cast(aligned(zero, x, axis), Kind.INT32) if zero else x


def _real(op: Operator, position: int, axis: int) -> Value:
    return dequantized(op.input(position), op.input(position + 1), op.input(position + 2), axis)


def _linear_product(op: Operator) -> Value:
    real = product(_real(op, 0, -2), _real(op, 3, -1))
    return _rounded(real, cast(op.input(6), Kind.FLOAT32), op.input(7), op.input(7).kind, -2)


def _linear_convolution(op: Operator) -> Value:
    bias = op.optional(8)
    real = convolved(
        op, _real(op, 0, 1), _real(op, 3, 0), bias and cast(bias, Kind.FLOAT32) * op.input(1) * op.input(4)
    )
    return _rounded(real, op.input(6), op.input(7), op.input(7).kind)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic,
    "MatMulInteger": lambda op: product(_centred(op, 0, -2), _centred(op, 1, -1)),
    "ConvInteger": lambda op: convolved(op, _centred(op, 0, 1), _centred(op, 1, 0), None),
    "QLinearMatMul": _linear_product,
    "QLinearConv": _linear_convolution,
}
