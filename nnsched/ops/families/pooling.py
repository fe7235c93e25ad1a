"""Pooling: one statistic for each window of each channel. Padding takes no part in it."""

from collections.abc import Callable

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, L4
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import (
    ACTIVATION,
    F16,
    F32,
    QI8,
    QU8,
    QUANTIZED,
    activation_range,
    real,
    store_activated,
    uniform_types,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types
from nnsched.ops.windows import (
    EXPLICIT,
    LAYOUT,
    PADDING,
    STRIDES,
    Sweep,
    explicit_padding,
    from_nhwc,
    layout_shape,
    nhwc_shape,
    sweeps,
    to_nhwc,
)

Statistic = Callable[[Sweep, Array, int], Array]
"""Pools along one axis."""


def pool_sweeps(call: Call) -> tuple[Sweep, Sweep]:
    """Down and across. Every window covers at least one input."""
    down, across = sweeps(call, call["filter_h"], call["filter_w"])
    covered = max(explicit_padding(call, "h")) < down.taps and max(explicit_padding(call, "w")) < across.taps
    require(covered, "the padding must be smaller than the window")
    return down, across


def _shapes(call: Call) -> list[Extents]:
    activation_range(call)
    (batch, _, _, depth), (down, across) = nhwc_shape(call), pool_sweeps(call)
    return [layout_shape(call, (batch, down.target, across.target, depth))]


def _work(call: Call) -> int:
    down, across = pool_sweeps(call)
    return call.output.size * min(down.taps, down.source) * min(across.taps, across.source)


def _maximum(sweep: Sweep, image: Array, axis: int) -> Array:
    return sweep.reduce(np.maximum, image, axis)


def _average(sweep: Sweep, image: Array, axis: int) -> Array:
    starts, stops = sweep.bounds()
    counts = (stops - starts).reshape([-1 if at == axis else 1 for at in range(4)])
    return np.asarray(sweep.reduce(np.add, image.astype(np.float64), axis) / counts)


def _root_mean_square(sweep: Sweep, image: Array, axis: int) -> Array:
    return np.asarray(np.sqrt(_average(sweep, np.square(image, dtype=np.float64), axis)))


def _pooling(name: str, statistic: Statistic, types: list[Types]) -> Signature:
    def reference(call: Call, image: Array) -> Array:
        image = real(to_nhwc(call, image), call.input())
        # The axis that shrinks more goes first, which keeps the image in between small.
        for axis, sweep in sorted(enumerate(pool_sweeps(call), 1), key=lambda s: s[1].target / s[1].source):
            image = statistic(sweep, image, axis)
        return from_nhwc(call, store_activated(image, call))

    window = {"filter_w": Attr(Param.INT), "filter_h": Attr(Param.INT)}
    return Signature(
        name=name,
        traits=Trait.POOL,
        inputs="input",
        ranks={"input": 4},
        attrs={**PADDING, **STRIDES, **window, **ACTIVATION, **LAYOUT},
        types=types,
        forms=[
            Form(f"input {padding} stride_w stride_h filter_w filter_h activation {layout}", level)
            for padding in (EXPLICIT, "padding")
            for layout, level in (("", L1), ("nchw", L3))
        ],
        keeps_quantization=True,
        shapes=_shapes,
        reference=reference,
        work=_work,
    )


_TYPES = uniform_types({F32: L1, F16: L3, QU8: L1, QI8: L4}, *QUANTIZED)

SIGNATURES = (
    _pooling("AVERAGE_POOL_2D", _average, _TYPES),
    _pooling("MAX_POOL_2D", _maximum, _TYPES),
    _pooling("L2_POOL_2D", _root_mean_square, uniform_types({F32: L1, F16: L3})),
)
