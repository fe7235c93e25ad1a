"""Reads a channels-last image between its pixels, at positions that are data."""

import itertools
from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.families.resampling import cubic_weights
from nnsched.ops.numeric import F16, F32, uniform_types
from nnsched.ops.signature import Attr, Call, Param, Signature

Blend = IntEnum("Blend", "NEAREST LINEAR CUBIC")
Beyond = IntEnum("Beyond", "ZEROS BORDER REFLECTION")
"""What lies outside the image."""

TAPS = {Blend.NEAREST: 1, Blend.LINEAR: 2, Blend.CUBIC: 4}
_FAR = 2.0**40


def _shapes(call: Call) -> list[Extents]:
    image, grid = call.shape(), call.shape(1)
    require(call["blend"] in set(Blend) and call["beyond"] in set(Beyond), "there is no such mode")
    fits = 3 <= len(image) == len(grid) and (grid[0], grid[-1]) == (image[0], len(image) - 2)
    require(
        fits and all(extent > 0 for extent in image[1:-1]),
        f"a grid of {list(grid)} does not address {list(image)}",
    )
    return [(*grid[:-1], image[-1])]


def _folded(call: Call, positions: Array, extent: int) -> Array:
    if call["beyond"] == Beyond.REFLECTION:
        low, span = (0, extent - 1) if call["align_corners"] else (-0.5, extent)
        positions = low + span - np.abs((positions - low) % (2 * span or 1) - span)
    return np.asarray(np.clip(positions, 0, extent - 1))


def _taps(call: Call, coordinates: Array, extent: int) -> list[tuple[Array, Array]]:
    """Along one axis, the pixels that each output blends, and their weights."""
    shares = (np.clip(np.nan_to_num(coordinates.astype(np.float64)), -_FAR, _FAR) + 1) / 2
    positions = shares * (extent - 1) if call["align_corners"] else shares * extent - 0.5
    if call["beyond"] != Beyond.ZEROS and call["blend"] != Blend.CUBIC:
        positions = _folded(call, positions, extent)
    taps, count = [], TAPS[call["blend"]]
    for offset in range(count):
        if count == 1:
            pixels, weights = np.rint(positions), np.ones_like(positions)
        else:
            pixels = np.floor(positions) + offset + 1 - count // 2
            weights = (
                1 - np.abs(pixels - positions) if count == 2 else cubic_weights(pixels - positions, -0.75)
            )
        if call["beyond"] == Beyond.ZEROS:
            weights = weights * ((pixels >= 0) & (pixels < extent))
        taps.append((_folded(call, pixels, extent).astype(np.intp), weights))
    return taps


def _sample(call: Call, image: Array, grid: Array) -> Array:
    """The grid's last axis lists coordinates from the innermost axis outwards, each from -1 to 1."""
    spatial = image.shape[1:-1]
    by_axis = [_taps(call, grid[..., -1 - axis], extent) for axis, extent in enumerate(spatial)]
    batch = np.arange(len(image)).reshape(-1, *[1] * len(spatial))
    result = np.zeros(call.output.extents, np.promote_types(image.dtype, np.float32))
    for corner in itertools.product(*by_axis):
        pixels, weights = zip(*corner, strict=True)
        weight = np.prod(weights, 0, result.dtype)[..., None]
        result += np.where(weight == 0, 0, image[(batch, *pixels)]) * weight  # Padding hides even a NaN.
    return result


SIGNATURES = (
    Signature(
        name="GRID_SAMPLE",
        inputs="input grid",
        attrs={
            "blend": Attr(Param.INT, Blend.LINEAR),
            "beyond": Attr(Param.INT, Beyond.ZEROS),
            "align_corners": Attr(Param.BOOL, False),
        },
        types=uniform_types({}, F32, F16),
        shapes=_shapes,
        reference=_sample,
        work=lambda call: call.output.size * TAPS[call["blend"]] ** call.shape(1)[-1],
    ),
)
