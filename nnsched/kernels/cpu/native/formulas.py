"""What each elementwise operation does to vectors. The last argument is its one parameter, if any."""

from collections.abc import Callable
from typing import Any

from nnsched.kernels.simd import functions
from nnsched.kernels.simd.value import Value, at_least, at_most, intrinsic, select


def maximum(a: Value, b: Value) -> Value:
    """NaN wins, from either side."""
    return select(b.equals(b), at_least(a, b), b)


def minimum(a: Value, b: Value) -> Value:
    return select(b.equals(b), at_most(a, b), b)


def _llvm(name: str) -> Callable[..., Value]:
    return lambda x, _: intrinsic(name, x)


def _plain(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x, _: function(x)


def _leaky(x: Value, slope: Any) -> Value:
    return select(x < 0, x * slope, x)


FORMULAS: dict[str, Callable[..., Value]] = {
    "IDENTITY": lambda x, _: x,
    "SHIFT": lambda x, amount: x + amount,
    "NEG": lambda x, _: -x,
    "SQUARE": lambda x, _: x * x,
    "ABS": lambda x, _: intrinsic("fabs", x) if x.is_float else select(x < 0, -x, x),
    "SQRT": _llvm("sqrt"),
    "RSQRT": lambda x, _: 1 / intrinsic("sqrt", x),
    "FLOOR": _llvm("floor"),
    "CEIL": _llvm("ceil"),
    "ROUND": _llvm("rint"),
    "LOG": _llvm("log"),
    "SIN": _llvm("sin"),
    "COS": _llvm("cos"),
    "EXP": _plain(functions.exp),
    "LOGISTIC": _plain(functions.logistic),
    "TANH": _plain(functions.tanh),
    "HARD_SWISH": _plain(functions.hard_swish),
    "GELU": _plain(functions.gelu),
    "GELU_TANH": _plain(functions.gelu_tanh),
    "LEAKY_RELU": _leaky,
    "ELU": lambda x, alpha: select(x < 0, (functions.decay(at_most(x, 0.0)) - 1) * alpha, x),
    "LOGICAL_NOT": lambda x, _: x.equals(0),
    "ADD": lambda a, b, _: a + b,
    "SUB": lambda a, b, _: a - b,
    "MUL": lambda a, b, _: a * b,
    "DIV": lambda a, b, _: a / b,
    "POW": lambda a, b, _: intrinsic("pow", a, b),
    "MAXIMUM": lambda a, b, _: maximum(a, b),
    "MINIMUM": lambda a, b, _: minimum(a, b),
    "SQUARED_DIFFERENCE": lambda a, b, _: (a - b) * (a - b),
    "PRELU": lambda x, slope, _: _leaky(x, slope),
    "EQUAL": lambda a, b, _: a.equals(b),
    "NOT_EQUAL": lambda a, b, _: ~a.equals(b),
    "LESS": lambda a, b, _: a < b,
    "LESS_EQUAL": lambda a, b, _: a <= b,
    "GREATER": lambda a, b, _: a > b,
    "GREATER_EQUAL": lambda a, b, _: a >= b,
    "LOGICAL_AND": lambda a, b, _: ~(a.equals(0) | b.equals(0)),
    "LOGICAL_OR": lambda a, b, _: ~(a.equals(0) & b.equals(0)),
    "SELECT": lambda condition, a, b, _: select(condition.equals(0), b, a),
}
