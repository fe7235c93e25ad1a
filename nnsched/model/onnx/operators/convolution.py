"""Convolutions and their transposes, over one, two or three axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.limits import MAX_RANK
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator, widening
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.onnx.operators.movement import END
from nnsched.model.onnx.quantized import as_floats, layer_weights, stored_weights
from nnsched.model.onnx.windows import (
    Window,
    channels_first,
    channels_last,
    halves,
    padded_late,
    padding_scheme,
    window_attrs,
    windows_of,
    with_same_padding,
)
from nnsched.model.optimize.extents import product
from nnsched.model.optimize.movement import (
    expanded,
    extent,
    joined,
    moved_axis,
    padded,
    picked,
    reshaped,
    reshaped_by,
    sliced,
    transposed,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.families.elements import Combine
from nnsched.ops.windows import Padding

_MAX_PLANES = 1024


def convolved(op: Operator, x: Value, filter_: Value, bias: Value | None) -> Value:
    taps = _taps(op, filter_)
    windows, groups = windows_of(op, taps), op["group"]
    require(groups > 0, f"group must be positive, not {groups}")
    support(len(taps) <= 3, "convolutions over more than three axes")
    if len(taps) < 3 and padding_scheme(op) == "SAME_UPPER":
        return _planar(x, filter_, bias, windows, groups, Padding.SAME)
    if padding_scheme(op).startswith("SAME"):
        x, windows = with_same_padding(x, windows, padding_scheme(op))
    if len(taps) < 3:
        return _planar(x, filter_, bias, windows, groups)
    return _by_planes(
        x, as_floats(filter_), windows[0], lambda x, w: _planar(x, w, bias, windows[1:], groups)
    )


def _taps(op: Operator, filter_: Value) -> list[int]:
    """A layer reads its filter's size in the run, so it may be open unless planes or padding depend on it."""
    if filter_.rank > 4 or padding_scheme(op) == "SAME_LOWER" or filter_.type.is_static:
        return op.extents(filter_, "filter")[2:]
    return op["kernel_shape"] or [1] * (filter_.rank - 2)


def _planar(
    x: Value,
    filter_: Value,
    bias: Value | None,
    windows: Sequence[Window],
    groups: int,
    padding: Padding | None = None,
) -> Value:
    outputs, depth = filter_.dims[:2]
    attrs = {
        "dilation_h": [Window(), *windows][-2].dilation,
        "dilation_w": windows[-1].dilation,
        "padding": padding,
    }
    if groups > 1 and depth == 1 and isinstance(outputs, int):
        kind, weights = "DEPTHWISE_CONV_2D", layer_weights(_with_rows(filter_), (1, 2, 3, 0), 3)
        attrs["depth_multiplier"] = outputs // groups
    else:
        kind, weights = (
            "GROUPED_CONV_2D" if groups > 1 else "CONV_2D",
            layer_weights(_with_rows(filter_), (0, 2, 3, 1), 0),
        )
        attrs["groups"] = groups if groups > 1 else None
    image = channels_last(x, len(windows))
    zeros = np.zeros(outputs) if isinstance(outputs, int) else None
    result = image.apply(kind, weights, bias or zeros, to=None, **window_attrs(windows), **attrs)
    return channels_first(result, len(windows))


def _with_rows(filter_: Value) -> Value:
    if filter_.rank == 4:
        return filter_
    stored = stored_weights(filter_)
    if stored and stored.array is not None and (not stored.type.channels or stored.type.channels.axis < 2):
        return stored.builder.constant(stored.array[:, :, None], stored.type)
    return expanded(as_floats(filter_), 2)


def _by_planes(x: Value, filter_: Value, window: Window, planar: Callable[[Value, Value], Value]) -> Value:
    """A third axis joins the batch, and the planes under its window join the channels."""
    support(window.taps <= _MAX_PLANES, f"a window of more than {_MAX_PLANES} planes")
    x = moved_axis(padded(x, {2: (window.before, window.after)}), 2, 1)
    starts = range(0, window.span, window.dilation)
    planes = [
        sliced(x, {1: slice(start, start + 1 - window.span or None, window.stride)}) for start in starts
    ]
    stack = joined([expanded(plane, 3) for plane in planes], 3)
    batch, depth, channels, _, *plane = stack.dims
    stack.builder.offer_extents(stack)
    images = reshaped(stack, (product((batch, depth)), product((channels, window.taps)), *plane))
    first, second, _, *taps = filter_.type.extents
    result = planar(images, reshaped(filter_, (first, second * window.taps, *taps)))
    return moved_axis(reshaped(result, (batch, depth, *result.dims[1:])), 1, 2)


def _spaced(x: Value, axis: int, step: int) -> Value:
    """With zeros between its elements along the axis."""
    if step == 1:
        return x
    spread = padded(expanded(x, axis + 1), {axis + 1: (0, step - 1)})
    dims = (*x.dims[:axis], product((x.dims[axis], step)), *x.dims[axis + 1 :])
    return sliced(reshaped(spread, dims), {axis: slice(1 - step)})


def _transposed_windows(op: Operator, x: Value, taps: Sequence[int]) -> list[Window]:
    """Their padding is what is cut from the full output. It is negative where that is lengthened."""
    windows, scheme, wanted = windows_of(op, taps), padding_scheme(op), op["output_shape"]
    for axis, (window, extra) in enumerate(
        zip(windows, op["output_padding"] or [0] * len(taps), strict=True)
    ):
        total, dim = None, x.dims[axis + 2] if wanted else None
        if isinstance(dim, int):
            total = (dim - 1) * window.stride + window.span + extra - wanted[axis - len(taps)]
        elif wanted:
            total = 0  # The output is fitted afterwards.
        elif scheme.startswith("SAME"):
            total = window.span + extra - window.stride
        if total is not None:
            window = window.padded_by(total, scheme) if total > 0 else replace(window, before=0, after=total)
        windows[axis] = replace(window, after=window.after - extra)
    return windows


def _conv_transpose(op: Operator) -> Value:
    x, bias, wanted = op.input(), op.optional(2), op["output_shape"]
    axes = [axis for axis in range(2, x.rank) if not isinstance(x.dims[axis], int)] if wanted else []
    if not axes:
        return _spread(op, x, bias)
    op.widen()
    full, bias = _spread(op, op.input(), None), op.optional(2)
    sizes = {axis: wanted[axis - x.rank] for axis in axes}
    return _fitted(full, sizes, padding_scheme(op), bias)


def _fitted(full: Value, sizes: dict[int, int], scheme: str, bias: Value | None) -> Value:
    """Cut at both ends or lengthened at the end, as a run requires. The new part has the bias too."""
    zero, excess = full.builder.constant(0), {axis: extent(full, axis) - size for axis, size in sizes.items()}
    full = padded_late(full, {axis: (zero, (-each).apply("MAXIMUM", 0)) for axis, each in excess.items()})
    starts = {axis: halves(each.apply("MAXIMUM", 0), scheme)[0] for axis, each in excess.items()}
    begin = joined([expanded(starts.get(axis, zero), 0) for axis in range(full.rank)], 0)
    type_ = full.type.with_shape(tuple(sizes.get(at, dim) for at, dim in enumerate(full.type.shape or ())))
    end = begin + [sizes.get(axis, END) for axis in range(full.rank)]
    (result,) = full.builder.apply_many("STRIDED_SLICE", [full], [type_], begin=begin, end=end)
    return result + expanded(bias, *range(1, full.rank - 1)) if bias else result


def _spread(op: Operator, x: Value, bias: Value | None) -> Value:
    filter_, groups = op.input(1), op["group"]
    inputs, outputs, *taps = op.extents(filter_, "filter")
    windows = _transposed_windows(op, x, taps)
    require(groups > 0 and inputs % groups == 0, f"{inputs} channels do not make {groups} equal groups")
    support(len(taps) <= 3, "convolutions over more than three axes")
    if groups == 1 and len(taps) < 3:
        for axis, window in enumerate(windows, 2):
            filter_ = _spaced(as_floats(filter_), axis, window.dilation) if window.dilation > 1 else filter_
        weights, image = layer_weights(_with_rows(filter_), (1, 2, 3, 0), 0), channels_last(x, len(taps))
        result = image.apply("TRANSPOSE_CONV_2D", weights, bias or np.zeros(outputs), **window_attrs(windows))
        return channels_first(result, len(taps))
    # What TRANSPOSE_CONV_2D lacks is a plain convolution of the spread input with the mirrored filter.
    filter_ = sliced(as_floats(filter_), dict.fromkeys(range(2, len(taps) + 2), slice(None, None, -1)))
    filter_ = moved_axis(reshaped(filter_, (groups, inputs // groups, outputs, *taps)), 1, 2)
    filter_ = reshaped(filter_, (groups * outputs, inputs // groups, *taps))
    for axis, window in enumerate(windows, 2):
        margins = window.span - 1 - window.before, window.span - 1 - window.after
        x = padded(_spaced(x, axis, window.stride), {axis: margins})
    plain = [Window(window.taps, dilation=window.dilation) for window in windows]
    if len(taps) < 3:
        return _planar(x, filter_, bias, plain, groups)
    return _by_planes(x, filter_, plain[0], lambda x, w: _planar(x, w, bias, plain[1:], groups))


def _columns_to_image(op: Operator) -> Value:
    """Adds each element at its place in the padded image, with the batch and the channels as one row."""
    columns, image, block = op.inputs
    (count,) = op.extents(image, "image_shape")
    require(count <= MAX_RANK - 2, f"an image cannot have {count} axes")
    windows = windows_of(op, [1] * count)
    sides = image + [each.before + each.after for each in windows]
    offsets = starts = op.builder.constant([0])
    for axis, window in enumerate(windows):
        side, taps = picked(sides, 0, axis), picked(block, 0, axis)
        places = (side - (taps - 1) * window.dilation - 1) / window.stride + 1
        offsets = reshaped_by(expanded(offsets * side, 1) + positions(taps) * window.dilation, (-1,))
        starts = reshaped_by(expanded(starts * side, 1) + positions(places) * window.stride, (-1,))
    batch, taps, places = (expanded(extent(each, 0), 0) for each in (columns, offsets, starts))
    lead = joined([batch, expanded(extent(columns, 1), 0) / taps], 0)
    rows = transposed(reshaped_by(columns, joined([lead, taps, places], 0)), (2, 3, 0, 1))
    zeros = filled(joined([sides.reduced("REDUCE_PROD", [0], keep=True), lead], 0), columns.like(0))
    targets = expanded(expanded(offsets, 1) + starts, 2)
    sums = moved_axis(zeros.apply("UPDATE_ND", targets, rows, combine=int(Combine.ADD)), 0, 2)
    margins = {axis: (-each.before, -each.after) for axis, each in enumerate(windows, 2)}
    return padded(reshaped_by(sums, joined([lead, sides], 0)), margins)


CONVERTERS: dict[str, Converter] = {
    "Col2Im": widening(_columns_to_image),
    "Conv": lambda op: convolved(op, op.input(), op.input(1), op.optional(2)),
    "ConvTranspose": _conv_transpose,
}
