"""Arithmetic, comparisons, activations and casts."""

import math
from functools import reduce

import numpy as np
from onnx import TensorProto

from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator, widening
from nnsched.model.onnx.operators.hybrid import dynamically_quantized
from nnsched.model.onnx.sequences import Item
from nnsched.model.onnx.tensors import kind_of
from nnsched.model.optimize.movement import cast
from nnsched.model.optimize.values import Value

_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg PRelu Round "
    "Sign Sin Sinh Softplus Sqrt Sub Tan Tanh"
)
_RENAMED = {
    "Sigmoid": "LOGISTIC",
    "HardSwish": "HARD_SWISH",
    "And": "LOGICAL_AND",
    "Or": "LOGICAL_OR",
    "Not": "LOGICAL_NOT",
    "Xor": "NOT_EQUAL",
    "BitwiseAnd": "BITWISE_AND",
    "BitwiseOr": "BITWISE_OR",
    "BitwiseXor": "BITWISE_XOR",
}
_COMPARISONS = {
    "Equal": "EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
}
_CLAMPS: dict[tuple[float | None, float | None], str] = {
    (0, math.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU1",
}


def _plain(kind: str, to: Kind | None = None) -> Converter:
    return lambda op: op.builder.apply(kind, *op.inputs, to=to)


def _pairwise(kind: str) -> Converter:
    return lambda op: reduce(lambda first, second: first.apply(kind, second), op.inputs)


def _sum(op: Operator) -> Value:
    if len(op.node.input) > 2:
        op.widen()
    return reduce(Value.__add__, op.inputs)


def _clip(op: Operator) -> Value:
    """A missing bound is the largest finite number, so no infinity gets through."""
    x = op.input()
    low, high = op.argument("min", x.kind), op.argument("max", x.kind)
    if x.kind.is_float:
        largest = np.finfo(x.kind.dtype).max
        low, high = low or x.like(-largest), high or x.like(largest)
        if kind := _CLAMPS.get((low.number, high.number)):
            return x.apply(kind)
        if low.number == 0 and low.rank == 0:  # A layer can take this half on.
            return x.apply("RELU").apply("MINIMUM", high)
    x = x.apply("MAXIMUM", low) if low else x
    return x.apply("MINIMUM", high) if high else x


def _hard_sigmoid(op: Operator) -> Value:
    """Through RELU6, which NNAPI has, and in the form in which hard swish is recognised."""
    x, slope, shift = op.input(), float(6 * op["alpha"]), float(6 * op["beta"])
    return ((x if math.isclose(slope, 1, rel_tol=1e-6) else x * slope) + shift).apply("RELU6") * (1 / 6)


def _pow(op: Operator) -> Value:
    base, exponent = op.inputs
    power = (
        exponent.number if exponent.type.rank == 0 or (base.type.rank and exponent.type.rank == 1) else None
    )
    if power in (2, 3):
        return base * base if power == 2 else base * base * base
    if power == 0.5 and base.kind.is_float:
        return base.apply("SQRT")
    if base.kind is Kind.FLOAT16 and exponent.kind is not Kind.FLOAT16:
        return cast(cast(base, Kind.FLOAT32).apply("POW", cast(exponent, Kind.FLOAT32)), base.kind)
    is_mixed = exponent.kind.is_float and not base.kind.is_float
    return base.apply("POW", cast(exponent, Kind.FLOAT32 if is_mixed else base.kind))


def _reciprocal(x: Value) -> Value:
    root = x.made_by("SQRT")
    return root.source.apply("RSQRT") if root else x.like(1) / x


def _div(op: Operator) -> Value:
    dividend, divisor = op.inputs
    is_one = dividend.number == 1 and dividend.rank == 0 and dividend.kind is divisor.kind
    return _reciprocal(divisor) if is_one else dividend / divisor


def _is_inf(op: Operator) -> Value:
    x = op.input()
    wanted = ((math.inf, op["detect_positive"]), (-math.inf, op["detect_negative"]))
    first, second = (x.test("EQUAL", infinity if detected else math.nan) for infinity, detected in wanted)
    return first.apply("LOGICAL_OR", second)


def _bit_shift(op: Operator) -> Value:
    """A count that is negative, or the width or more, shifts every bit out."""
    (x, count), left = op.inputs, op.choice("direction", "LEFT", "RIGHT") == "LEFT"
    inside = count.test("GREATER_EQUAL", 0).apply(
        "LOGICAL_AND", count.test("LESS", 8 * x.kind.dtype.itemsize)
    )
    if left:
        return inside.select(x.apply("LEFT_SHIFT", count), 0)
    return inside.select(x.apply("RIGHT_SHIFT", count), -cast(x.test("LESS", 0), x.kind))


def _cast(op: Operator, kind: Kind) -> Value:
    stored = op.scope.stored(op.node.input[0])
    if stored and stored.data_type == TensorProto.BFLOAT16:
        return op.builder.constant(op.scope.conversion.weights.contents(stored), kind)
    return cast(op.input(), kind)


def _dropout(op: Operator) -> list[Value]:
    x, training = op.input(), op.argument("training_mode")
    support(not training or training.number == 0, "Dropout that may be in training mode")
    if not op.wants(1):
        return [x]
    return [x, cast(x.apply("ZEROS_LIKE").test("EQUAL", 0), Kind.BOOL if op.version >= 10 else x.kind)]


def _identity(op: Operator) -> Item:
    """It passes sequences on too."""
    return op.input() if op.scope.stored(op.node.input[0]) else op.scope.item(op.node.input[0])


def _relu(x: Value) -> Value:
    return x.apply("RELU") if x.kind.is_float else x.apply("MAXIMUM", 0)


def _selu(op: Operator) -> Value:
    return op.input().apply("ELU", alpha=op["alpha"]) * float(op["gamma"])


CONVERTERS: dict[str, Converter] = {
    **{name: _plain(name.upper()) for name in _SAME_NAME.split()},
    **{name: _plain(kind) for name, kind in _RENAMED.items()},
    **{name: _plain(kind, Kind.BOOL) for name, kind in _COMPARISONS.items()},
    "Sum": _sum,
    "Max": _pairwise("MAXIMUM"),
    "Min": _pairwise("MINIMUM"),
    "Mean": widening(lambda op: _sum(op) / len(op.node.input)),
    "Mul": lambda op: dynamically_quantized(op) or op.input(0) * op.input(1),
    "Div": _div,
    "Mod": lambda op: op.input().apply("TRUNCATE_MOD" if op["fmod"] else "FLOOR_MOD", op.input(1)),
    "Pow": _pow,
    "Reciprocal": lambda op: _reciprocal(op.input()),
    "BitShift": _bit_shift,
    "BitwiseNot": lambda op: op.input().apply("BITWISE_XOR", ~np.zeros((), op.input().kind.dtype)),
    "IsNaN": lambda op: op.input().test("NOT_EQUAL", op.input()),
    "IsInf": _is_inf,
    "Where": lambda op: op.input().select(op.input(1), op.input(2)),
    "Relu": lambda op: _relu(op.input()),
    "Clip": _clip,
    "LeakyRelu": lambda op: op.input().apply("LEAKY_RELU", alpha=op["alpha"]),
    "ThresholdedRelu": lambda op: op.input().test("GREATER", op["alpha"]).select(op.input(), 0),
    "Elu": lambda op: op.input().apply("ELU", alpha=op["alpha"]),
    "Selu": widening(_selu),
    "Gelu": lambda op: op.input().apply(
        "GELU", approximate=op.choice("approximate", "none", "tanh") == "tanh"
    ),
    "HardSigmoid": _hard_sigmoid,
    "Softsign": widening(lambda op: op.input() / (op.input().apply("ABS") + 1)),
    "Mish": widening(lambda op: op.input() * op.input().apply("SOFTPLUS").apply("TANH")),
    "Cast": lambda op: _cast(op, kind_of(op["to"])),
    "CastLike": lambda op: _cast(op, op.input(1).kind),
    "Identity": _identity,
    "Dropout": _dropout,
}
