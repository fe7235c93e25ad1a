"""Resizing of images, to a given size or by a given scale.

Every kind samples the same positions. LiteRT's reference kernel for int8 and int16 instead rounds its
bilinear step to ten bits, and so drifts from these results, and from its own default kernel's.
"""

from dataclasses import replace

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, L4
from nnsched.graph.quantization import round_half_away
from nnsched.graph.sizes import Size, scaled
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import F16, F32, INTEGERS, QI8, QU8, QUANTIZED, real, store, uniform_types
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait
from nnsched.ops.windows import LAYOUT, from_nhwc, layout_shape, nhwc_shape, to_nhwc

_SIDES = {1: "height", 2: "width"}
"""By their axes in NHWC, which is how the functions here number them."""


def _target(call: Call, axis: int) -> int:
    side, source = _SIDES[axis], nhwc_shape(call)[axis]
    size, scale = call[side], call[f"{side}_scale"]
    require((size is None) != (scale is None), f"it needs either {side} or {side}_scale")
    require(source > 0, f"the input's {side} must not be zero")
    if size is None:
        require(0 < scale < 2**31, f"{side}_scale must be positive and finite, not {scale}")
        size = scaled(source, scale)
    require(size > 0, f"the output's {side} must be positive, not {size}")
    return size if isinstance(size, Size) else int(size)


def _shapes(call: Call) -> list[Extents]:
    both = call["align_corners"] and call["half_pixel_centers"]
    require(not both, "align_corners and half_pixel_centers exclude each other")
    batch, _, _, depth = nhwc_shape(call)
    return [layout_shape(call, (batch, _target(call, 1), _target(call, 2), depth))]


def _positions(call: Call, axis: int) -> Array:
    """Where the outputs lie in the input. In float32, whose rounding decides ties as NNAPI's does."""
    source, target = nhwc_shape(call)[axis], _target(call, axis)
    corner = 1 if call["align_corners"] and target > 1 else 0
    step = np.float32(source - corner) / np.float32(target - corner)
    return (np.arange(target, dtype=np.float32) + (0.5 if call["half_pixel_centers"] else 0)) * step


def nearest_sources(call: Call, axis: int) -> Array:
    """For each output row (axis 1) or column (axis 2), the one that it copies."""
    rounded = (round_half_away if call["align_corners"] else np.floor)(_positions(call, axis))
    return np.asarray(np.minimum(rounded.astype(np.int64), nhwc_shape(call)[axis] - 1))


def bilinear_sources(call: Call, axis: int) -> tuple[Array, Array, Array]:
    """For each output row (axis 1) or column (axis 2), the two that it blends, and the second's weight."""
    positions = np.maximum(_positions(call, axis) - (0.5 if call["half_pixel_centers"] else 0), 0)
    whole, last = np.floor(positions), nhwc_shape(call)[axis] - 1
    first, second = whole.astype(np.int64), np.ceil(positions).astype(np.int64)
    return np.minimum(first, last), np.minimum(second, last), positions - whole


def _axes(call: Call) -> list[int]:
    """The axis that shrinks more goes first, which keeps the image in between small."""
    return sorted(_SIDES, key=lambda axis: _target(call, axis) / nhwc_shape(call)[axis])


def _nearest(call: Call, image: Array) -> Array:
    image = to_nhwc(call, image)
    for axis in _axes(call):
        image = image.take(nearest_sources(call, axis), axis)
    return from_nhwc(call, image)


def _bilinear(call: Call, image: Array) -> Array:
    image = real(to_nhwc(call, image), call.input())
    for axis in _axes(call):
        first, second, weights = bilinear_sources(call, axis)
        weights = weights.reshape([-1 if at == axis else 1 for at in range(4)])
        image = image.take(first, axis) * (1 - weights) + image.take(second, axis) * weights
    return from_nhwc(call, store(image, call.output))


_FORMS = [
    Form(f"input {size} nchw {optional}", level)
    for size in ("width height", "width_scale height_scale")
    for optional, level in (("", L3), ("align_corners", L4), ("align_corners half_pixel_centers", L4))
]

_BILINEAR = Signature(
    name="RESIZE_BILINEAR",
    size_attrs=("width", "height"),
    inputs="input",
    ranks={"input": 4},
    attrs={
        **dict.fromkeys(("width", "height"), Attr(Param.INT, None)),
        **dict.fromkeys(("width_scale", "height_scale"), Attr(Param.FLOAT, None)),
        **LAYOUT,
        **dict.fromkeys(("align_corners", "half_pixel_centers"), Attr(Param.BOOL, False)),
    },
    types=uniform_types({F32: L1, F16: L3, QU8: L3, QI8: L4}, *QUANTIZED),
    forms=[Form("input width height", L1), Form("input width_scale height_scale", L3), *_FORMS],
    keeps_quantization=True,
    shapes=_shapes,
    reference=_bilinear,
    work=lambda call: 4 * call.output.size,
)

SIGNATURES = (
    _BILINEAR,
    replace(
        _BILINEAR,
        name="RESIZE_NEAREST_NEIGHBOR",
        traits=Trait.COPY,
        types=uniform_types({F32: L3, F16: L3, QU8: L3, QI8: L4}, *QUANTIZED, *INTEGERS),
        forms=_FORMS,
        reference=_nearest,
        work=lambda call: call.output.size,
    ),
)
