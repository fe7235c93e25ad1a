"""What each elementwise operation does to vectors. The last argument is its one parameter, if any."""

from collections.abc import Callable
from typing import Any

from nnsched.kernels.simd import functions
from nnsched.kernels.simd.staging import builder
from nnsched.kernels.simd.value import F32, F64, Value, at_least, at_most, clamp, intrinsic, select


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


def _truncated_quotient(a: Value, b: Value) -> Value:
    """Of integers. The processor would trap on a divisor of 0, and on the lowest integer over -1."""
    traps = b.equals(0) | b.equals(-1)
    return select(traps, a * b, Value(builder().sdiv(a.ir, select(traps, 1, b).ir)))


def _remainder(a: Value, b: Value) -> Value:
    """With the sign of `a`."""
    if a.is_float:
        return Value(builder().frem(a.ir, b.ir))
    return select(b.equals(0), 0, a - _truncated_quotient(a, b) * b)


def _overshoots(remainder: Value, b: Value) -> Value:
    """Whether the truncated quotient lies above the true one."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (b < 0))


def _floor_quotient(a: Value, b: Value) -> Value:
    if a.is_float:  # In float32, a quotient just below an integer could be rounded up to it.
        return intrinsic("floor", a.to(F64) / b.to(F64)).to(F32)
    return _truncated_quotient(a, b) - _overshoots(_remainder(a, b), b)


def _floor_remainder(a: Value, b: Value) -> Value:
    remainder = _remainder(a, b)
    return select(_overshoots(remainder, b), remainder + b, remainder)


FORMULAS: dict[str, Callable[..., Value]] = {
    "IDENTITY": lambda x, _: x,
    "SHIFT": lambda x, amount: x + amount,
    "ROUND_TO_MULTIPLE": lambda x, step: intrinsic("rint", x / step) * step,
    "NONZERO": lambda x, _: ~x.equals(0),
    "CLAMP_TO_BYTE": lambda x, _: clamp(x, 0, 255),
    "SIGN": lambda x, _: select(x < 0, -1, select(x > 0, 1, x)),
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
    "SWISH": lambda x, _: x * functions.logistic(x),
    "SOFTPLUS": _plain(functions.softplus),
    "ERF": _plain(functions.erf),
    "GELU": _plain(functions.gelu),
    "GELU_TANH": _plain(functions.gelu_tanh),
    "LEAKY_RELU": _leaky,
    "ELU": lambda x, alpha: select(x < 0, (functions.decay(at_most(x, 0.0)) - 1) * alpha, x),
    "LOGICAL_NOT": lambda x, _: x.equals(0),
    "ADD": lambda a, b, _: a + b,
    "SUB": lambda a, b, _: a - b,
    "MUL": lambda a, b, _: a * b,
    "DIV": lambda a, b, _: a / b,
    "TRUNCATED_DIV": lambda a, b, _: _truncated_quotient(a, b),
    "FLOOR_DIV": lambda a, b, _: _floor_quotient(a, b),
    "FLOOR_MOD": lambda a, b, _: _floor_remainder(a, b),
    "BITWISE_XOR": lambda a, b, _: a ^ b,
    "RIGHT_SHIFT": lambda a, b, highest_bit: a >> clamp(b, 0, highest_bit),
    "ATAN2": lambda a, b, _: intrinsic("atan2", a, b),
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


POOLS = {"AVERAGE_POOL_2D": "mean", "MAX_POOL_2D": "max", "L2_POOL_2D": "rms"}
"""How each pooling combines the elements in its window."""
