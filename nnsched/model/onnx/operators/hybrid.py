"""Recognises a dynamically quantised layer, and makes it a hybrid one: 8-bit weights, and a rounded input."""

from functools import partial

from onnx import NodeProto

from nnsched.graph.types import Kind
from nnsched.model.onnx.functions import STANDARD_DOMAINS
from nnsched.model.onnx.operator import Operator, schema_of
from nnsched.model.onnx.operators.convolution import convolved
from nnsched.model.onnx.operators.products import product
from nnsched.model.onnx.quantized import dequantized
from nnsched.model.optimize.values import Value


def _maker(op: Operator, name: str, *kinds: str) -> NodeProto | None:
    node = op.scope.makers.get(name)
    return node if node and node.op_type in kinds and node.domain in STANDARD_DOMAINS else None


def real_input(op: Operator, *positions: int) -> Value:
    """What the integers, scale and zero point at these positions stand for."""
    integers, scale, zero = positions
    source = _maker(op, op.node.input[integers], "DynamicQuantizeLinear")
    if source and source.output == [op.node.input[at] for at in positions if at < len(op.node.input)]:
        return op.scope.read(source.input[0]).apply("ROUND_TO_8_BITS")
    return dequantized(op.input(integers), op.input(scale), op.optional(zero), -1)


def dynamically_quantized(op: Operator) -> Value | None:
    """For `Mul(Cast(MatMulInteger(q, weights, zero, ...)), Mul(scale, weight_scale))`, or ConvInteger.

    A bias in integers may be added before the Cast.
    """
    maker = partial(_maker, op)
    for sums, factor in (op.node.input, op.node.input[::-1]):
        cast, scales = maker(sums, "Cast"), maker(factor, "Mul")
        addition = maker(cast.input[0], "Add") if cast else None
        products, *biases = addition.input if addition else cast.input if cast else [""]
        layer = maker(products, "MatMulInteger", "ConvInteger")
        source = maker(layer.input[0], "DynamicQuantizeLinear") if layer else None
        if not (scales and layer and source) or op.scope.read(sums).kind is not Kind.FLOAT32:
            continue
        integers, scale, zero = source.output
        schema = schema_of(layer.op_type, op.scope.opset)
        if schema and layer.input[::2] == [integers, zero] and scale in scales.input:
            weight_scale = op.scope.read(scales.input[scales.input[0] == scale])
            x = op.scope.read(source.input[0]).apply("ROUND_TO_8_BITS")
            result = _layer(Operator(op.scope, layer, schema), x, weight_scale)
            if not result or not biases:
                return result
            return result + op.scope.read(biases[0]).apply("CAST", to=Kind.FLOAT32) * op.scope.read(factor)
    return None


def _layer(op: Operator, x: Value, scale: Value) -> Value | None:
    weights, zero = op.input(1), op.optional(3)
    if weights.array is None or scale.array is None or scale.rank > 1:
        return None
    if op.schema.name == "MatMulInteger":
        return product(x, dequantized(weights, scale, zero, -1)) if weights.rank == 2 else None
    return convolved(op, x, dequantized(weights, scale, zero, 0), None) if scale.array.size == 1 else None
