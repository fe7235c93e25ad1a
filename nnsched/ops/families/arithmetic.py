"""Arithmetic between tensors, element by element, with broadcasting."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L2, L3, L4, FeatureLevel
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.numeric import (
    ACTIVATION,
    F16,
    F32,
    I32,
    INTEGERS,
    QI8,
    QS16,
    QU8,
    QUANTIZED,
    Activation,
    activation_range,
    broadcast_inputs,
    real,
    saturated,
    store,
    store_activated,
    truncated_quotient,
    uniform_types,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types

Binary = Callable[[Array, Array], Array]


def _shapes(call: Call) -> list[Extents]:
    activation_range(call)
    return broadcast_inputs(call)


def _apply(function: Binary, call: Call, first: Array, second: Array) -> Array:
    return store_activated(function(real(first, call.input(0)), real(second, call.input(1))), call)


def _binary(name: str, function: Binary, types: list[Types], inputs: str = "first second") -> Signature:
    levels = [row.level for row in types if row.level]
    return Signature(
        name=name,
        traits=Trait.ELEMENTWISE,
        inputs=inputs,
        types=types,
        forms=[Form(inputs, min(levels))] if levels else [],
        nnapi_max_rank=None,
        shapes=_shapes,
        reference=lambda call, first, second: _apply(function, call, first, second),
    )


def _fused(name: str, function: Binary, levels: dict[Kind, FeatureLevel]) -> Signature:
    return replace(
        _binary(name, function, uniform_types(levels, *QUANTIZED, *INTEGERS)),
        attrs=ACTIVATION,
        forms=[Form("first second activation", L1)],
        nnapi_max_rank=4,
        level=_fused_level,
    )


def _fused_level(call: Call) -> FeatureLevel | None:
    """NNAPI fuses no activation into integer arithmetic."""
    activated = isinstance(call["activation"], int) and call["activation"] != Activation.NONE
    return None if activated and call.output.kind is I32 else L1


def _product_level(call: Call) -> FeatureLevel | None:
    """NNAPI can only scale a quantised product down."""
    scales_up = call.output.scale <= call.input(0).scale * call.input(1).scale
    return None if scales_up and call.output.kind.is_quantized else _fused_level(call)


def _divide(call: Call, dividend: Array, divisor: Array) -> Array:
    """Integer quotients round down, or with `truncate` towards zero. A zero divisor makes them zero."""
    whole = truncated_quotient if call["truncate"] else np.floor_divide
    return _apply(whole if call.output.kind in INTEGERS else np.divide, call, dividend, divisor)


def _floor_divide(dividend: Array, divisor: Array) -> Array:
    if dividend.dtype.kind == "f":
        return np.asarray(np.floor(dividend.astype(np.float64) / divisor))
    return dividend // divisor


def _power(base: Array, exponent: Array) -> Array:
    """A power of an integer loses its fraction. With a real exponent it is computed in float64."""
    if base.dtype.kind == "f":
        return np.asarray(base**exponent)
    if exponent.dtype.kind == "f":
        return saturated(base.astype(np.float64) ** exponent, base.dtype)
    inverse = np.where(abs(base) == 1, base ** (exponent % 2), 0)
    return np.where(exponent < 0, inverse, base ** np.maximum(exponent, 0))


def _shift_right(values: Array, shifts: Array) -> Array:
    return np.asarray(values >> np.clip(shifts, 0, 8 * values.itemsize - 1))


def _add_n_shapes(call: Call) -> list[Extents]:
    shapes = {call.shape(position) for position in range(len(call.inputs))}
    require(len(shapes) == 1, "it needs one or more inputs, all of one shape")
    return list(shapes)


def _add_n(call: Call, *terms: Array) -> Array:
    return store(reduce(np.add, (real(term, call.input(at)) for at, term in enumerate(terms))), call.output)


_ADD_LEVELS = {F32: L1, F16: L3, QU8: L1, QI8: L4, I32: L4}
_EXTREME_TYPES = uniform_types({F32: L3, F16: L3, I32: L3, QU8: L3, QI8: L4}, *QUANTIZED, *INTEGERS)
_PLAIN_TYPES = uniform_types({}, F32, F16, *INTEGERS)
_POWER_TYPES = [
    *uniform_types({F32: L3, F16: L3}, *INTEGERS),
    *(Types((kind, F32), (kind,), None) for kind in INTEGERS),
]
_CURVE = Trait.ELEMENTWISE | Trait.TRANSCENDENTAL

SIGNATURES = (
    _fused("ADD", np.add, _ADD_LEVELS),
    _fused("SUB", np.subtract, {**_ADD_LEVELS, F32: L2, QU8: L3}),
    replace(_fused("MUL", np.multiply, _ADD_LEVELS), level=_product_level),
    replace(
        _fused("DIV", np.divide, {F32: L2, F16: L3, I32: L4}),
        attrs={**ACTIVATION, "truncate": Attr(Param.BOOL, False)},
        reference=_divide,
    ),
    _binary("MAXIMUM", np.maximum, _EXTREME_TYPES),
    _binary("MINIMUM", np.minimum, _EXTREME_TYPES),
    replace(_binary("POW", _power, _POWER_TYPES, "base exponent"), traits=_CURVE),
    _binary(
        "PRELU",
        lambda x, alpha: np.where(x < 0, x * alpha, x),
        [*uniform_types({F32: L3, F16: L3, QU8: L3, QI8: L4}), Types((QS16, QI8), (QS16,), None)],
        "input alpha",
    ),
    _binary("FLOOR_DIV", _floor_divide, _PLAIN_TYPES),
    _binary("FLOOR_MOD", np.mod, _PLAIN_TYPES),
    _binary(
        "SQUARED_DIFFERENCE", lambda a, b: np.square(a - b), _PLAIN_TYPES + uniform_types({}, *QUANTIZED)
    ),
    replace(_binary("ATAN2", np.arctan2, uniform_types({}, F32, F16), "y x"), traits=_CURVE),
    _binary("TRUNCATE_MOD", np.fmod, _PLAIN_TYPES),
    _binary("BITWISE_AND", np.bitwise_and, uniform_types({}, *INTEGERS)),
    _binary("BITWISE_OR", np.bitwise_or, uniform_types({}, *INTEGERS)),
    _binary("LEFT_SHIFT", np.left_shift, uniform_types({}, *INTEGERS), "input shift"),
    _binary("BITWISE_XOR", np.bitwise_xor, uniform_types({}, *INTEGERS)),
    _binary("RIGHT_SHIFT", _shift_right, uniform_types({}, *INTEGERS), "input shift"),
    Signature(
        name="ADD_N",
        traits=Trait.ELEMENTWISE,
        inputs="terms*",
        types=_PLAIN_TYPES + uniform_types({}, *QUANTIZED),
        shapes=_add_n_shapes,
        reference=_add_n,
        work=lambda call: len(call.inputs) * call.output.size,
    ),
)
