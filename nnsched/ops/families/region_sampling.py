"""Pools regions of a channels-last image as Mask R-CNN does. ROI_ALIGN has other rules at the edges."""

import math

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import check_indices
from nnsched.ops.numeric import F16, F32, I64
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Param, Signature, Types

_INPUTS = "input regions images"
_MAX_SAMPLES = 2**14
"""Along one side of one region."""


def _shapes(call: Call) -> list[Extents]:
    (_, *plane, channels), (count,) = call.shape(), call.shape(2)
    Operands(call, _INPUTS).shaped("regions", count, 4)
    require(min(*plane, call["height"], call["width"]) > 0, "the image and the output must not be empty")
    return [(count, call["height"], call["width"], channels)]


def _pooled_rows(call: Call, rows: Array, bins: int, start: float, end: float) -> Array:
    """The weights of the two axes multiply, so each axis can be pooled by itself."""
    shift, length = (0.5, end - start) if call["half_pixel"] else (0, max(end - start, 1))
    samples = call["samples"] if call["samples"] > 0 else math.ceil(length / bins)
    require(samples * bins <= _MAX_SAMPLES, f"a region needs more than {_MAX_SAMPLES:,} samples a side")
    if samples <= 0:
        return np.zeros((bins, *rows.shape[1:]), np.float32)
    places = (
        start - shift + (np.arange(bins * samples).reshape(bins, samples) + 0.5) * length / bins / samples
    )
    inside, places = (places >= -1) & (places <= len(rows)), np.clip(places, 0, len(rows) - 1)
    pixels = np.minimum(np.hstack([places, places + 1]).astype(np.intp), len(rows) - 1)
    weights = np.hstack([(1 - places % 1) * inside, places % 1 * inside]).astype(np.float32)
    terms = rows[pixels] * weights[..., None, None]
    return np.asarray(terms.max(1) if call["maximum"] else terms.sum(1) / samples)


def _pool(call: Call, data: Array, regions: Array, images: Array) -> Array:
    """A region is left, top, right and bottom. A sample more than a pixel outside the image is zero."""
    check_indices(images, len(data))
    corners, result = regions * np.float32(call["scale"]), np.empty(call.output.extents, np.float32)
    require(np.isfinite(corners).all(), "the regions must be finite")
    for pooled, image, (left, top, right, bottom) in zip(result, images, corners.tolist(), strict=True):
        columns = _pooled_rows(call, data[image], call["height"], top, bottom).swapaxes(0, 1)
        pooled[...] = _pooled_rows(call, columns, call["width"], left, right).swapaxes(0, 1)
    return result


SIGNATURES = (
    Signature(
        name="ROI_SAMPLE",
        inputs=_INPUTS,
        ranks={"input": 4, "images": 1},
        attrs={
            **dict.fromkeys(("height", "width"), Attr(Param.INT)),
            **dict.fromkeys(("half_pixel", "maximum"), Attr(Param.BOOL, False)),
            "scale": Attr(Param.FLOAT, 1.0),
            "samples": Attr(Param.INT, 0),  # Along each side of a bin; by default, about one for each pixel.
        },
        types=[Types((kind, kind, I64), (kind,), None) for kind in (F32, F16)],
        shapes=_shapes,
        reference=_pool,
    ),
)
