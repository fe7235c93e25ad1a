"""Operations that look inside regions of interest: pooling each to one size, and finding keypoints."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.core.levels import L3
from nnsched.graph.quantization import round_half_away
from nnsched.graph.types import Array, Extents
from nnsched.ops.boxes import as_float32, box_types, check_batch_indices, check_boxes, check_coordinates
from nnsched.ops.numeric import F16, I32, store
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature
from nnsched.ops.windows import LAYOUT, from_nhwc, layout_shape, nhwc_shape, to_nhwc

MAX_SAMPLES = 1024
"""Along one side of a bin. Detectors use 2."""

_INPUTS = "input boxes batch_indices"
_SIZES = {
    "output_h": Attr(Param.INT),
    "output_w": Attr(Param.INT),
    "stride_h": Attr(Param.FLOAT, 1.0),
    "stride_w": Attr(Param.FLOAT, 1.0),
}
_SAMPLES = {"samples_h": Attr(Param.INT, 0), "samples_w": Attr(Param.INT, 0)}

_Resampler = Callable[[Call, str, Array, float, float], Array]
"""Takes the part of an array's first axis, "h" or "w", between two coordinates to the output's size."""


def _pooled_shapes(call: Call) -> list[Extents]:
    operands, count = Operands(call, _INPUTS), call.shape(1)[0]
    require(call.input().size > 0, "the feature map must not be empty")
    operands.shaped("boxes", count, 4)
    operands.shaped("batch_indices", count)
    for name in _SIZES:
        require(call[name] > 0, f"{name} must be positive, not {call[name]}")
    for name in _SAMPLES:
        samples = call.attrs.get(name, 0)
        require(0 <= samples <= MAX_SAMPLES, f"{name} must be from 0 to {MAX_SAMPLES}, not {samples}")
    return [layout_shape(call, (count, call["output_h"], call["output_w"], nhwc_shape(call)[3]))]


def _pool(resample: _Resampler, call: Call, images: Array, boxes: Array, batch_indices: Array) -> Array:
    """Both kinds of pooling are separable, so they go over one axis and then the other."""
    images = as_float32(to_nhwc(call, images), call.input())
    batch, height, width, depth = images.shape
    boxes = as_float32(boxes, call.input(1))
    check_boxes(boxes)
    check_batch_indices(batch_indices, batch)
    scaled = boxes / np.array([call["stride_w"], call["stride_h"]] * 2, np.float32)
    edges = np.array([width, height] * 2) * (1 + 2**-10)  # A float16 stride can push a box just past one.
    for stray in np.flatnonzero(~((scaled >= 0) & (scaled <= edges)).all(axis=1)):
        raise BadDataError(f"box {stray} leaves the feature map: {boxes[stray].tolist()}")
    # The axis that shrinks more goes first, or what lies between could dwarf both input and output.
    axes = [0, 1] if call["output_h"] * width <= call["output_w"] * height else [1, 0]
    pooled = np.empty((len(boxes), call["output_h"], call["output_w"], depth), np.float32)
    for index, (left, top, right, bottom) in enumerate(scaled.tolist()):
        region, spans = images[batch_indices[index]], [(top, bottom), (left, right)]
        for axis in axes:
            region = resample(call, "hw"[axis], region.swapaxes(0, axis), *spans[axis]).swapaxes(0, axis)
        pooled[index] = region
    return from_nhwc(call, store(pooled, call.output))


def _bin_means(call: Call, axis: str, values: Array, start: float, end: float) -> Array:
    bins, last = call[f"output_{axis}"], len(values) - 1
    step = max(end - start, 1) / bins
    samples = call[f"samples_{axis}"] or math.ceil(np.float32(step))
    total = np.zeros((bins, *values.shape[1:]))
    for sample in range(samples):
        points = np.minimum(start + (np.arange(bins) + (sample + 0.5) / samples) * step, last)
        below = points.astype(np.intp)
        share = (points - below)[:, None, None]
        total += values[below] * (1 - share) + values[np.minimum(below + 1, last)] * share
    return np.asarray(total / samples)


def _bin_maxima(call: Call, axis: str, values: Array, start: float, end: float) -> Array:
    bins = call[f"output_{axis}"]
    first, last = round_half_away(np.array([start, end])).astype(np.intp)
    edges = np.arange(bins + 1) * (last - first + 1)
    starts, ends = first + edges[:-1] // bins, np.minimum(first - (-edges[1:] // bins), len(values))
    best = values[ends - 1]
    for offset in range((ends - starts).max()):
        best = np.maximum(best, values[np.minimum(starts + offset, ends - 1)])
    return np.where((starts < ends)[:, None, None], best, 0)


def _keypoint_shapes(call: Call) -> list[Extents]:
    count, height, width, keypoints = nhwc_shape(call)
    require(height == width >= 2, f"heatmaps must be square and at least 2 by 2, not {height} by {width}")
    Operands(call, "heatmaps boxes").shaped("boxes", count, 4)
    return [(count, keypoints), (count, keypoints, 2)]


def _keypoints(call: Call, heatmaps: Array, boxes: Array) -> list[Array]:
    count, size, _, keypoints = nhwc_shape(call)
    maps = as_float32(to_nhwc(call, heatmaps), call.input()).transpose(0, 3, 1, 2)
    boxes = as_float32(boxes, call.input(1))
    check_boxes(boxes)
    flat = maps.reshape(count, keypoints, size * size)
    rows, columns = np.divmod(flat.argmax(axis=2), size)

    def near(down: int, across: int) -> Array:
        row, column = (
            size - 1 - abs(size - 1 - abs(at)) for at in (rows + down, columns + across)
        )  # Mirrors.
        return np.take_along_axis(flat, (row * size + column)[..., None], axis=2)[..., 0]

    scores, shifts = _summit(near, 1e-3 if call.input().kind is F16 else 1e-5)
    shares = (np.dstack([columns, rows]) + shifts + 0.5) / size
    points = boxes[:, None, :2] + shares * (boxes[:, None, 2:] - boxes[:, None, :2])
    return [store(scores, call.outputs[0]), store(points, call.outputs[1])]


def _summit(near: Callable[[int, int], Array], tolerance: float) -> tuple[Array, Array]:
    """The top of the quadratic through a peak's neighbours: its height, and its shift in x and y."""
    peak = near(0, 0)
    dx, dy = (near(0, 1) - near(0, -1)) / 2, (near(1, 0) - near(-1, 0)) / 2
    dxx, dyy = near(0, -1) - 2 * peak + near(0, 1), near(-1, 0) - 2 * peak + near(1, 0)
    dxy = (near(1, 1) - near(1, -1) - near(-1, 1) + near(-1, -1)) / 4
    determinant = dxx * dyy - dxy * dxy
    solvable = abs(determinant) >= tolerance * (1 + dxx * dyy)
    shifts = np.where(solvable, np.stack([dxy * dy - dyy * dx, dxy * dx - dxx * dy]) / determinant, 0)
    x, y = shifts * (1.5 / np.maximum(abs(shifts).max(axis=0), 1.5))  # It stays among the neighbours.
    return peak + dx * x + dy * y + (dxx * x * x + dyy * y * y) / 2 + dxy * x * y, np.dstack([x, y])


ROI_ALIGN = Signature(
    name="ROI_ALIGN",
    inputs=_INPUTS,
    ranks={"input": 4, "boxes": 2, "batch_indices": 1},
    attrs={**_SIZES, **_SAMPLES, **LAYOUT},
    types=box_types(lambda data, box: ((data, box, I32), (data,))),
    forms=[Form(" ".join([_INPUTS, *_SIZES, *_SAMPLES, *LAYOUT]), L3)],
    check=check_coordinates,
    shapes=_pooled_shapes,
    reference=lambda call, *inputs: _pool(_bin_means, call, *inputs),
    work=lambda call: call.output.size * 4 * math.prod(call.attrs.get(name) or 2 for name in _SAMPLES),
)

SIGNATURES = (
    ROI_ALIGN,
    replace(
        ROI_ALIGN,
        name="ROI_POOLING",
        attrs={**_SIZES, **LAYOUT},
        forms=[Form(" ".join([_INPUTS, *_SIZES, *LAYOUT]), L3)],
        keeps_quantization=True,
        reference=lambda call, *inputs: _pool(_bin_maxima, call, *inputs),
    ),
    Signature(
        name="HEATMAP_MAX_KEYPOINT",
        inputs="heatmaps boxes",
        ranks={"heatmaps": 4, "boxes": 2},
        attrs=LAYOUT,
        outputs=(2,),
        types=box_types(lambda data, box: ((data, box), (data, box))),
        forms=[Form("heatmaps boxes nchw", L3)],
        check=check_coordinates,
        shapes=_keypoint_shapes,
        reference=_keypoints,
    ),
)
