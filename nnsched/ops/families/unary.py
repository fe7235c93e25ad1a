"""Functions of one element: activations and elementary mathematics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from nnsched.core.levels import L1, L3, L4, L7, FeatureLevel
from nnsched.graph.types import Array, Kind
from nnsched.ops.numeric import (
    F16,
    F32,
    I32,
    INTEGERS,
    QI8,
    QU8,
    QUANTIZED,
    if_output_spans,
    real,
    same_shape,
    store,
    uniform_types,
    unless_requantized,
)
from nnsched.ops.signature import Attr, Form, Param, Signature, Trait

_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
"""Abramowitz and Stegun's formula 7.1.26, whose error of 1.5e-7 is about that of float32."""


def _unary(
    name: str,
    function: Callable[..., Array],
    levels: Mapping[Kind, FeatureLevel],
    *beyond: Kind,
    traits: Trait = Trait.NONE,
    **attrs: Attr,
) -> Signature:
    """`function` takes real values, and the attributes by name. Any float or quantised kind will do."""
    return Signature(
        name=name,
        traits=Trait.ELEMENTWISE | traits,
        inputs="input",
        attrs=attrs,
        types=uniform_types(levels, F32, F16, *QUANTIZED, *beyond),
        forms=[Form(" ".join(["input", *attrs]), min(levels.values()))] if levels else [],
        nnapi_max_rank=4 if L1 in levels.values() else None,  # Only the oldest of them limit the rank.
        shapes=same_shape,
        reference=lambda call, x: store(function(real(x, call.input()), **call.attrs), call.output),
    )


def _clamp(name: str, low: int, high: int | None) -> Signature:
    signature = _unary(
        name, lambda x: np.clip(x, low, high), _ACTIVATION_LEVELS, I32, traits=Trait.ACTIVATION
    )
    return replace(signature, level=unless_requantized)


def _normal_distribution(x: Array) -> Array:
    """The share of a standard normal distribution that lies below x."""
    z = np.abs(x, dtype=np.float64) / math.sqrt(2)
    tail = np.polyval(_ERFC_SERIES, 1 / (1 + _ERFC_SLOPE * z)) * np.exp(-z * z) / 2
    return np.asarray(np.where(x < 0, tail, 1 - tail))


def _gelu(x: Array, approximate: bool) -> Array:
    if approximate:
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)
    return np.asarray(x * _normal_distribution(x))


def _erf(x: Array) -> Array:
    """Near zero the series keeps the relative error small, which the formula does not."""
    x = x.astype(np.float64)
    series = 2 / math.sqrt(math.pi) * x * np.polyval((-1 / 42, 1 / 10, -1 / 3, 1), x * x)
    return np.where(np.abs(x) < 0.25, series, 2 * _normal_distribution(x * math.sqrt(2)) - 1)


_ELEMENTARY: dict[str, Callable[[Array], Array]] = {
    "TAN": np.tan,
    "ASIN": np.arcsin,
    "ACOS": np.arccos,
    "ATAN": np.arctan,
    "SINH": np.sinh,
    "COSH": np.cosh,
    "ASINH": np.arcsinh,
    "ACOSH": np.arccosh,
    "ATANH": np.arctanh,
    "EXPM1": np.expm1,
    "LOG1P": np.log1p,
    "ERF": _erf,
    "SOFTPLUS": lambda x: np.logaddexp(x, 0),
}
_ACTIVATION_LEVELS = {F32: L1, F16: L3, QU8: L1, QI8: L4}
_FLOAT_LEVELS = {F32: L3, F16: L3}
_CURVE = Trait.ACTIVATION | Trait.TRANSCENDENTAL

SIGNATURES = (
    _clamp("RELU", 0, None),
    _clamp("RELU1", -1, 1),
    _clamp("RELU6", 0, 6),
    replace(
        _unary("LOGISTIC", lambda x: 1 / (1 + np.exp(-x)), _ACTIVATION_LEVELS, traits=_CURVE),
        level=lambda call: if_output_spans(call, 0, 1),
    ),
    replace(
        _unary("TANH", np.tanh, {**_ACTIVATION_LEVELS, QU8: L3}, traits=_CURVE),
        level=lambda call: if_output_spans(call, -1, 1),
    ),
    _unary(
        "HARD_SWISH",
        lambda x: x * (np.clip(x + 3, 0, 6) / 6),
        dict.fromkeys((F32, F16, QU8, QI8), L4),
        traits=Trait.ACTIVATION,
    ),
    _unary(
        "ELU",
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        {F32: L4, F16: L4},
        traits=_CURVE,
        alpha=Attr(Param.FLOAT, 1.0),
    ),
    _unary("ABS", np.abs, {**_FLOAT_LEVELS, I32: L4}, *INTEGERS),
    _unary("NEG", np.negative, {**_FLOAT_LEVELS, I32: L3}, *INTEGERS),
    _unary("EXP", np.exp, _FLOAT_LEVELS, traits=Trait.TRANSCENDENTAL),
    _unary("LOG", np.log, _FLOAT_LEVELS, traits=Trait.TRANSCENDENTAL),
    _unary("SIN", np.sin, _FLOAT_LEVELS, traits=Trait.TRANSCENDENTAL),
    _unary("SQRT", np.sqrt, _FLOAT_LEVELS),
    _unary("RSQRT", lambda x: 1 / np.sqrt(x), {**_FLOAT_LEVELS, QU8: L7, QI8: L7}),
    _unary("FLOOR", np.floor, {F32: L1, F16: L3}),
    _unary("CEIL", np.ceil, {}),
    _unary("ROUND", np.rint, {}),
    _unary("COS", np.cos, {}, traits=Trait.TRANSCENDENTAL),
    _unary("SIGN", np.sign, {}, *INTEGERS),
    _unary("SQUARE", np.square, {}, *INTEGERS),
    _unary("RELU_0_TO_1", lambda x: np.clip(x, 0, 1), {}, traits=Trait.ACTIVATION),
    _unary(
        "LEAKY_RELU",
        lambda x, alpha: np.where(x < 0, alpha * x, x),
        {},
        traits=Trait.ACTIVATION,
        alpha=Attr(Param.FLOAT, 0.2),
    ),
    _unary("GELU", _gelu, {}, traits=_CURVE, approximate=Attr(Param.BOOL, False)),
    *(_unary(name, function, {}, traits=Trait.TRANSCENDENTAL) for name, function in _ELEMENTARY.items()),
)
