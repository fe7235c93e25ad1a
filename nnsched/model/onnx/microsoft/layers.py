"""Convolutions and products with what was fused into them. The optimiser fuses it again."""

from typing import Any

from nnsched.core.errors import require
from nnsched.model.onnx.errors import printable, support
from nnsched.model.onnx.microsoft.schema import FLOAT, FLOATS, INTS, Definition
from nnsched.model.onnx.microsoft.standard import forwarded, standard
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.products import product
from nnsched.model.optimize.movement import moved_axis
from nnsched.model.optimize.values import Value

_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
"""Each with its parameters, in order."""
_CONV = {
    "auto_pad": "NOTSET",
    "group": 1,
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), INTS),
}
_GEMM = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0}


def _parameter_names(op: Operator) -> tuple[str, ...]:
    name = op["activation"]
    support(not name or name in _ACTIVATIONS, f"{op.schema.name} with the activation {printable(name)}")
    return _ACTIVATIONS.get(name, ())


def _activated(op: Operator, x: Value, parameters: dict[str, Any]) -> Value:
    if op["activation"] == "Clip":
        return standard(
            op, "Clip", [x, *(None if each is None else x.like(each) for each in parameters.values())]
        )[0]
    return standard(op, op["activation"], [x], **parameters)[0] if op["activation"] else x


def _convolution(op: Operator) -> Value:
    (result,) = standard(op, "Conv", [op.input(), op.input(1), op.optional(2)], **forwarded(op, _CONV))
    addend, names, numbers = op.optional(3), _parameter_names(op), op["activation_params"] or []
    require(len(numbers) >= len(names), f"its activation needs {len(names)} parameters, not {len(numbers)}")
    return _activated(op, result + addend if addend else result, dict(zip(names, numbers, strict=False)))


def _gemm(op: Operator) -> Value:
    (result,) = standard(op, "Gemm", [op.input(), op.input(1), op.optional(2)], **forwarded(op, _GEMM))
    return _activated(op, result, {name: op[f"activation_{name}"] for name in _parameter_names(op)})


def _matmul(op: Operator) -> Value:
    """With `transBatch`, an operand's first axis is its rows. A vector has nothing to transpose."""

    def operand(position: int, letter: str) -> Value:
        x = op.input(position)
        x = moved_axis(x, 0, -2) if op[f"transBatch{letter}"] else x
        return moved_axis(x, -1, -2) if op[f"trans{letter}"] and x.rank > 1 else x

    if op["alpha"] == 1:
        return product(operand(0, "A"), operand(1, "B"))
    op.widen()
    return product(operand(0, "A"), operand(1, "B")) * float(op["alpha"])


_MATMUL = {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0}
DEFINITIONS = (
    Definition(
        "FusedConv", _convolution, "X W B? Z?", "Y", {**_CONV, "activation": "", "activation_params": FLOATS}
    ),
    Definition(
        "FusedGemm",
        _gemm,
        "A B C?",
        "Y",
        {**_GEMM, "activation": "", **{f"activation_{name}": FLOAT for name in ("alpha", "beta", "gamma")}},
    ),
    Definition("FusedMatMul", _matmul, "A B", "Y", _MATMUL),
    Definition("TransposeMatMul", _matmul, "A B", "Y", _MATMUL),
)
