"""Operations that make booleans, combine them, or choose by them."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from nnsched.core.levels import L1, L3, L4, FeatureLevel
from nnsched.graph.types import Array, TensorType, are_compatible
from nnsched.ops.numeric import (
    BOOL,
    F16,
    F32,
    I32,
    INTEGERS,
    QI8,
    QU8,
    QUANTIZED,
    broadcast_inputs,
    real,
    store,
    uniform_types,
)
from nnsched.ops.signature import Call, Form, Signature, Trait

_LEVELS = {F32: L3, F16: L3, I32: L3, QU8: L3, QI8: L4}


def _comparable(stored: Array, type_: TensorType) -> Array:
    """Scales are float32, so real values that differ only beyond that precision count as equal."""
    return real(stored, type_).astype(np.float32) if type_.kind.is_quantized else stored


def _comparison(name: str, function: np.ufunc) -> Signature:
    return Signature(
        name=name,
        traits=Trait.ELEMENTWISE,
        inputs="first second",
        types=[
            replace(row, outputs=(BOOL,))
            for row in uniform_types({**_LEVELS, BOOL: L3}, *QUANTIZED, *INTEGERS)
        ],
        forms=[Form("first second", L3)],
        nnapi_max_rank=None,
        shapes=broadcast_inputs,
        reference=lambda call, a, b: function(_comparable(a, call.input(0)), _comparable(b, call.input(1))),
    )


def _logical(name: str, function: np.ufunc, inputs: str) -> Signature:
    return Signature(
        name=name,
        traits=Trait.ELEMENTWISE,
        inputs=inputs,
        types=uniform_types({BOOL: L3}),
        forms=[Form(inputs, L3)],
        nnapi_max_rank=None,
        shapes=broadcast_inputs,
        reference=lambda call, *values: function(*values),
    )


def _select_level(call: Call) -> FeatureLevel | None:
    """NNAPI's SELECT does not broadcast."""
    shapes = (call.input(position).shape for position in range(3))
    return L1 if all(are_compatible(*pair) for pair in combinations(shapes, 2)) else None


def _select(call: Call, condition: Array, if_true: Array, if_false: Array) -> Array:
    return store(
        np.where(condition, real(if_true, call.input(1)), real(if_false, call.input(2))), call.output
    )


SIGNATURES = (
    _comparison("EQUAL", np.equal),
    _comparison("NOT_EQUAL", np.not_equal),
    _comparison("LESS", np.less),
    _comparison("LESS_EQUAL", np.less_equal),
    _comparison("GREATER", np.greater),
    _comparison("GREATER_EQUAL", np.greater_equal),
    _logical("LOGICAL_AND", np.logical_and, "first second"),
    _logical("LOGICAL_OR", np.logical_or, "first second"),
    _logical("LOGICAL_NOT", np.logical_not, "input"),
    Signature(
        name="SELECT",
        traits=Trait.ELEMENTWISE,
        inputs="condition if_true if_false",
        types=[
            replace(row, inputs=(BOOL, *row.inputs))
            for row in uniform_types(_LEVELS, BOOL, *QUANTIZED, *INTEGERS)
        ],
        forms=[Form("condition if_true if_false", L3)],
        nnapi_max_rank=None,
        level=_select_level,
        shapes=broadcast_inputs,
        reference=_select,
    ),
)
