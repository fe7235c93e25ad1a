"""Conversion from one kind of element to another."""

from itertools import product

import numpy as np

from nnsched.core.levels import L1, L3, L4, FeatureLevel
from nnsched.graph.types import Array, Kind
from nnsched.ops.numeric import (
    F16,
    F32,
    I32,
    INTEGERS,
    QC8,
    QI8,
    QS8,
    QS16,
    QU8,
    QU16,
    QUANTIZED,
    real,
    same_shape,
    saturated,
    store,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types


def _convert(call: Call, values: Array) -> Array:
    return store(real(values, call.input()), call.output)


def _cast(call: Call, values: Array) -> Array:
    """Ignores scales and zero points.

    Floats lose their fractions and saturate, with NaN as zero. Integers wrap, but saturate into quint8.
    """
    target = call.output
    if target.dtype.kind in "iu" and (call.input().kind.is_float or target.kind is QU8):
        return saturated(values, target.dtype)
    return values.astype(target.dtype)


def rounded_to_8_bits(values: Array, by_row: bool = False) -> Array:
    """Dynamic quantisation: to the nearest of 256 even levels that span zero and the tensor, or each row."""
    axis = -1 if by_row and values.ndim else None
    low, high = values.min(axis, keepdims=True, initial=0), values.max(axis, keepdims=True, initial=0)
    step = (high - low) / 255
    step = np.where(step == 0, np.float32(1), step)
    zero = np.rint(-low / step)
    return np.asarray(np.clip(np.rint(values / step), -zero, 255 - zero) * step)


def _cast_level(source: Kind, target: Kind) -> FeatureLevel | None:
    if {source, target} <= {F32, F16, I32, QU8}:
        return L3
    return L4 if source is target and source not in INTEGERS else None


SIGNATURES = (
    Signature(
        name="QUANTIZE",
        traits=Trait.ELEMENTWISE,
        inputs="input",
        types=[
            *(Types((kind,), (QU8,), L3) for kind in (F32, F16)),
            *(Types((kind,), (QI8,), L4) for kind in (F32, F16)),
            *(Types((a,), (b,), None) for a, b in product((F32, F16), (QS8, QC8, QS16, QU16))),
            *(Types((a,), (b,), None) for a, b in product(QUANTIZED, QUANTIZED)),
        ],
        forms=[Form("input", L3)],
        nnapi_max_rank=None,
        shapes=same_shape,
        reference=_convert,
    ),
    Signature(
        name="DEQUANTIZE",
        traits=Trait.ELEMENTWISE,
        inputs="input",
        types=[
            Types((QU8,), (F32,), L1),
            Types((QU8,), (F16,), L3),
            *(Types((a,), (b,), L3) for a, b in product((QS8, QC8), (F32, F16))),
            *(Types((QI8,), (kind,), L4) for kind in (F32, F16)),
            *(Types((a,), (b,), None) for a, b in product((QS16, QU16), (F32, F16))),
            Types((F16,), (F32,), None),
        ],
        forms=[Form("input", L1)],
        shapes=same_shape,
        reference=_convert,
    ),
    Signature(
        name="ROUND_TO_8_BITS",
        inputs="input",
        attrs={"by_row": Attr(Param.BOOL, False)},
        types=[Types((F32,), (F32,), None)],
        shapes=same_shape,
        reference=lambda call, values: rounded_to_8_bits(values, call["by_row"]),
    ),
    Signature(
        name="CAST",
        traits=Trait.ELEMENTWISE,
        inputs="input",
        types=[Types((a,), (b,), _cast_level(a, b)) for a, b in product(Kind, Kind) if QC8 not in (a, b)],
        forms=[Form("input", L3)],
        nnapi_max_rank=None,
        shapes=same_shape,
        reference=_cast,
    ),
)
