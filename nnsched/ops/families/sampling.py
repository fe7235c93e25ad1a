"""Random draws."""

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import vector
from nnsched.ops.numeric import F16, F32, I32
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types

_INPUTS = "logits seeds"


def _shapes(call: Call) -> list[Extents]:
    batch, classes = call.shape()
    require(classes > 0, "there must be a class to draw")
    require(call["samples"] >= 0, f"samples must not be negative, but is {call['samples']}")
    Operands(call, _INPUTS).shaped("seeds", 2)
    return [(batch, call["samples"])]


def _draw(call: Call, logits: Array, seeds: Array) -> Array:
    """The same seeds give the same draws, except that two zeros ask for fresh ones."""
    generator = np.random.default_rng(seeds.astype(np.uint32) if seeds.any() else None)
    drawn = np.empty(call.output.extents, np.int32)
    for index, row in enumerate(logits.astype(np.float64)):
        possible = np.flatnonzero(np.isfinite(row))
        require(len(possible), f"row {index} of the logits has no finite value")
        bounds = np.cumsum(np.exp(row[possible] - row[possible].max()))
        drawn[index] = possible[
            bounds[:-1].searchsorted(generator.random(call["samples"]) * bounds[-1], "right")
        ]
    return drawn


def _noise(call: Call) -> Array:
    """From the standard normal distribution, or else uniform from 0 up to 1. Each run draws afresh."""
    generator = np.random.default_rng()
    return (generator.standard_normal if call["normal"] else generator.random)(
        call.output.extents, np.float32
    )


SIGNATURES = (
    Signature(
        name="RANDOM",
        size_attrs=("shape",),
        inputs="",
        attrs={"shape": Attr(Param.INTS), "normal": Attr(Param.BOOL, False)},
        types=[Types((), (F32,), None)],
        is_random=True,
        shapes=lambda call: [vector(call, "shape")],
        reference=_noise,
    ),
    Signature(
        name="RANDOM_MULTINOMIAL",
        inputs=_INPUTS,
        ranks={"logits": 2, "seeds": 1},
        attrs={"samples": Attr(Param.INT)},
        types=[Types((kind, I32), (I32,), L3) for kind in (F32, F16)],
        forms=[Form("logits samples seeds", L3)],
        shapes=_shapes,
        reference=_draw,
    ),
)
