"""The shared elementwise formulas, with NVIDIA's library in place of its curves and LLVM's intrinsics."""

import math
from collections.abc import Callable

from nnsched.kernels.lowering import formulas
from nnsched.kernels.simd.value import F32, F64, Value, at_least, call, clamp, select


def library(name: str, *arguments: Value) -> Value:
    return call(f"__nv_{name}f", F32, *arguments)


def _unary(name: str) -> Callable[..., Value]:
    return lambda x, _: library(name, x)


def _gelu_tanh(x: Value, _: Value) -> Value:
    return x * 0.5 * (library("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _floor_quotient(a: Value, b: Value, alpha: Value) -> Value:
    if not a.is_float:
        return formulas.FORMULAS["FLOOR_DIV"](a, b, alpha)
    return call("__nv_floor", F64, a.to(F64) / b.to(F64)).to(F32)


def _floor_remainder(a: Value, b: Value, alpha: Value) -> Value:
    if not a.is_float:
        return formulas.FORMULAS["FLOOR_MOD"](a, b, alpha)
    remainder = library("fmod", a, b)  # LLVM's own would divide, and lose digits.
    return select(~remainder.equals(0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


_PLAIN = ("SQRT", "RSQRT", "FLOOR", "CEIL", "LOG", "SIN", "COS", "EXP", "TANH", "ERF")

FORMULAS: dict[str, Callable[..., Value]] = {
    **formulas.FORMULAS,
    **{kind: _unary(kind.lower()) for kind in _PLAIN},
    "ROUND": _unary("rint"),
    "ROUND_TO_MULTIPLE": lambda x, step: library("rint", x / step) * step,
    "ABS": lambda x, _: library("fabs", x) if x.is_float else select(x < 0, -x, x),
    "POW": lambda a, b, _: library("pow", a, b),
    "ATAN2": lambda a, b, _: library("atan2", a, b),
    "FLOOR_DIV": _floor_quotient,
    "FLOOR_MOD": _floor_remainder,
    "LOGISTIC": lambda x, _: 1 / (library("exp", -x) + 1),
    "SWISH": lambda x, _: x / (library("exp", -x) + 1),
    "SOFTPLUS": lambda x, _: at_least(x, 0) + library("log1p", library("exp", -library("fabs", x))),
    "HARD_SWISH": lambda x, _: x * clamp(x + 3, 0, 6) * (1 / 6),
    "GELU": lambda x, _: x * 0.5 * (library("erf", x * math.sqrt(0.5)) + 1),
    "GELU_TANH": _gelu_tanh,
    "ELU": lambda x, alpha: select(x < 0, library("expm1", x) * alpha, x),
}
