"""Layers with 8-bit weights, whose inputs are quantised as they arrive."""

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.microsoft.schema import FLOAT, FLOATS, INT, STRINGS, Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.hybrid import real_input
from nnsched.model.onnx.operators.products import product
from nnsched.model.onnx.operators.recurrent import quantized_lstm
from nnsched.model.onnx.quantized import dequantized
from nnsched.model.optimize.movement import cast, expanded, transposed
from nnsched.model.optimize.values import Value


def _layer(op: Operator, x: Value) -> Value:
    scale, bias = op.needed("b_scale"), op.argument("bias")
    result = cast(product(x, dequantized(op.input(1), scale, op.argument("b_zero_point"), -1)), scale.kind)
    return result + bias if bias else result


def _dynamic_product(op: Operator) -> Value:
    return _layer(op, op.input().apply("ROUND_TO_8_BITS"))


def _integer_product(op: Operator) -> Value:
    return _layer(op, real_input(op, 0, 2, 4))


def _lstm(op: Operator) -> list[Value]:
    def weights(position: int, scale_at: int) -> Value:
        steps, scale, zero = (cast(op.input(at), Kind.FLOAT32) for at in (position, scale_at, scale_at + 1))
        require(steps.rank == 3, f"its weights must be [directions, inputs, gates], not {steps.type}")
        scale, zero = (expanded(each, *range(each.rank, 3)) for each in (scale, zero))
        return (transposed(steps, (0, 2, 1)) - zero) * scale

    return quantized_lstm(op, weights(1, 8), weights(2, 10))


_LSTM = {
    "direction": "forward",
    "hidden_size": INT,
    "activations": STRINGS,
    "activation_alpha": FLOATS,
    "activation_beta": FLOATS,
    "clip": FLOAT,
    "input_forget": 0,
}
DEFINITIONS = (
    Definition("DynamicQuantizeMatMul", _dynamic_product, "A B:Q b_scale b_zero_point:Q? bias?", "Y", {}),
    Definition(
        "MatMulIntegerToFloat",
        _integer_product,
        "A:P B:Q a_scale b_scale a_zero_point:P? b_zero_point:Q? bias?",
        "Y",
        {},
    ),
    Definition(
        "DynamicQuantizeLSTM",
        _lstm,
        "X W:Q R:Q B? sequence_lens:M? initial_h? initial_c? P? "
        "W_scale W_zero_point:Q R_scale R_zero_point:Q",
        "Y? Y_h? Y_c?",
        _LSTM,
    ),
)
