"""Operations that rescale each element by a statistic of its neighbours."""

import math
from collections.abc import Callable

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, L4, FeatureLevel
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import (
    F16,
    F32,
    QI8,
    QU8,
    QUANTIZED,
    if_output_spans,
    normalized_axis,
    real,
    same_shape,
    store,
    uniform_types,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait
from nnsched.ops.windows import LAYOUT, Sweep

SMALLEST_NORM = 1e-6
"""L2_NORMALIZATION divides by no less, so that zeros stay zeros."""

_AXIS = {"axis": Attr(Param.INT, -1)}
_ONE = Attr(Param.FLOAT, 1.0)


def around_axis(call: Call) -> tuple[int, int, int]:
    """The input as [all axes before `axis`, that axis, all axes after it]."""
    shape = call.shape()
    axis = normalized_axis(call["axis"], len(shape))
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _axis_shapes(call: Call) -> list[Extents]:
    around_axis(call)
    return same_shape(call)


def _softmax_shapes(call: Call) -> list[Extents]:
    require(0 < call["beta"] < math.inf, f"beta must be positive and finite, not {call['beta']}")
    return _axis_shapes(call)


def _local_response_shapes(call: Call) -> list[Extents]:
    require(call["radius"] >= 0, f"radius must not be negative, but is {call['radius']}")
    return _axis_shapes(call)


def _level(call: Call, *early_ranks: int, span: tuple[int, int] = (0, 1)) -> FeatureLevel | None:
    """The first drivers take only `early_ranks`. An 8-bit output must cover `span`."""
    return if_output_spans(call, *span) and (L1 if call.input().rank in early_ranks else L3)


def _on_real_values(function: Callable[[Call, Array], Array]) -> Callable[[Call, Array], Array]:
    def reference(call: Call, values: Array) -> Array:
        return store(function(call, real(values, call.input())), call.output) if values.size else values

    return reference


def _exponents(call: Call, logits: Array) -> Array:
    """Shifted to end at zero, so that none overflows."""
    return np.asarray((logits - logits.max(call["axis"], keepdims=True)) * call["beta"])


def _softmax(call: Call, logits: Array) -> Array:
    odds = np.exp(_exponents(call, logits))
    return np.asarray(odds / odds.sum(call["axis"], keepdims=True))


def _log_softmax(call: Call, logits: Array) -> Array:
    """The highest score's 1 is kept out of the sum, where it would swamp the small terms."""
    exponents, axis = _exponents(call, logits), call["axis"]
    peaks = exponents == 0
    others = np.where(peaks, 0, np.exp(exponents)).sum(axis, np.float64, keepdims=True)
    return np.asarray(exponents - np.log1p(others + (peaks.sum(axis, keepdims=True) - 1)))


def _l2(call: Call, values: Array) -> Array:
    norms = np.sqrt(np.square(values, dtype=np.float64).sum(call["axis"], keepdims=True))
    return np.asarray(values / np.maximum(norms, SMALLEST_NORM))


def _local_response(call: Call, values: Array) -> Array:
    depth = values.shape[call["axis"]]
    radius = min(call["radius"], depth)
    window = Sweep(source=depth, target=depth, taps=2 * radius + 1, stride=1, dilation=1, before=radius)
    squares = window.reduce(np.add, np.square(values), call["axis"])
    return np.asarray(values / (call["bias"] + call["alpha"] * squares) ** call["beta"])


def _instance(call: Call, image: Array) -> Array:
    plane = (2, 3) if call["nchw"] else (1, 2)
    centred = image - image.mean(plane, np.float64, keepdims=True)
    variance = np.square(centred).mean(plane, keepdims=True)
    return np.asarray(centred * call["gamma"] / np.sqrt(variance + call["epsilon"]) + call["beta"])


SIGNATURES = (
    Signature(
        name="SOFTMAX",
        traits=Trait.ALONG_AXIS | Trait.NORMALIZATION | Trait.TRANSCENDENTAL,
        inputs="input",
        attrs={"beta": _ONE, **_AXIS},
        types=uniform_types({F32: L1, F16: L3, QU8: L1, QI8: L4}, *QUANTIZED),
        forms=[Form("input beta", L1), Form("input beta axis", L3)],
        level=lambda call: _level(call, 2, 4),
        shapes=_softmax_shapes,
        reference=_on_real_values(_softmax),
    ),
    Signature(
        name="LOG_SOFTMAX",
        traits=Trait.ALONG_AXIS | Trait.NORMALIZATION | Trait.TRANSCENDENTAL,
        inputs="input",
        attrs={"beta": _ONE, **_AXIS},
        types=uniform_types({F32: L3, F16: L3}, *QUANTIZED),
        forms=[Form("input beta axis", L3)],
        nnapi_max_rank=None,
        shapes=_softmax_shapes,
        reference=_on_real_values(_log_softmax),
    ),
    Signature(
        name="L2_NORMALIZATION",
        traits=Trait.ALONG_AXIS | Trait.NORMALIZATION,
        inputs="input",
        attrs=_AXIS,
        types=uniform_types({F32: L1, F16: L3, QU8: L3, QI8: L4}, *QUANTIZED),
        forms=[Form("input", L1), Form("input axis", L3)],
        level=lambda call: _level(call, 4, span=(-1, 1)),
        shapes=_axis_shapes,
        reference=_on_real_values(_l2),
    ),
    Signature(
        name="LOCAL_RESPONSE_NORMALIZATION",
        traits=Trait.ALONG_AXIS | Trait.NORMALIZATION,
        inputs="input",
        attrs={
            "radius": Attr(Param.INT),
            "bias": _ONE,
            "alpha": _ONE,
            "beta": Attr(Param.FLOAT, 0.5),
            **_AXIS,
        },
        types=uniform_types({F32: L1, F16: L3}),
        forms=[Form("input radius bias alpha beta", L1), Form("input radius bias alpha beta axis", L3)],
        level=lambda call: _level(call, 4),
        shapes=_local_response_shapes,
        reference=_on_real_values(_local_response),
        work=lambda call: call.output.size * min(2 * call["radius"] + 1, around_axis(call)[1]),
    ),
    Signature(
        name="INSTANCE_NORMALIZATION",
        traits=Trait.NORMALIZATION,
        inputs="input",
        ranks={"input": 4},
        attrs={"gamma": _ONE, "beta": Attr(Param.FLOAT, 0.0), "epsilon": Attr(Param.FLOAT, 1e-5), **LAYOUT},
        types=uniform_types({F32: L3, F16: L3}),
        forms=[Form("input gamma beta epsilon nchw", L3)],
        shapes=same_shape,
        reference=_on_real_values(_instance),
    ),
)
