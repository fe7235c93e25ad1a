"""Convolutions and their transposes, over one, two or three axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnsched.core.errors import require
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.quantized import as_floats, layer_weights, stored_weights
from nnsched.model.onnx.windows import (
    Window,
    channels_first,
    channels_last,
    padding_scheme,
    window_attrs,
    windows_of,
    with_same_padding,
)
from nnsched.model.optimize.extents import product
from nnsched.model.optimize.movement import expanded, joined, moved_axis, padded, reshaped, sliced
from nnsched.model.optimize.values import Value
from nnsched.ops.windows import Padding

_MAX_PLANES = 1024


def convolved(op: Operator, x: Value, filter_: Value, bias: Value | None) -> Value:
    _, _, *taps = op.extents(filter_, "filter")
    windows, groups = windows_of(op, taps), op["group"]
    require(groups > 0, f"group must be positive, not {groups}")
    support(len(taps) <= 3, "convolutions over more than three axes")
    if len(taps) < 3 and padding_scheme(op) == "SAME_UPPER":
        return _planar(x, filter_, bias, windows, groups, Padding.SAME)
    if padding_scheme(op).startswith("SAME"):
        windows = with_same_padding(op, windows, x.dims[2:])
    if len(taps) < 3:
        return _planar(x, filter_, bias, windows, groups)
    return _by_planes(
        x, as_floats(filter_), windows[0], lambda x, w: _planar(x, w, bias, windows[1:], groups)
    )


def _planar(
    x: Value,
    filter_: Value,
    bias: Value | None,
    windows: Sequence[Window],
    groups: int,
    padding: Padding | None = None,
) -> Value:
    outputs, depth = filter_.type.extents[:2]
    attrs = {
        "dilation_h": [Window(), *windows][-2].dilation,
        "dilation_w": windows[-1].dilation,
        "padding": padding,
    }
    if groups > 1 and depth == 1:
        kind, weights = "DEPTHWISE_CONV_2D", layer_weights(_with_rows(filter_), (1, 2, 3, 0), 3)
        attrs["depth_multiplier"] = outputs // groups
    else:
        kind, weights = (
            "GROUPED_CONV_2D" if groups > 1 else "CONV_2D",
            layer_weights(_with_rows(filter_), (0, 2, 3, 1), 0),
        )
        attrs["groups"] = groups if groups > 1 else None
    image = channels_last(x, len(windows))
    result = image.apply(kind, weights, bias or np.zeros(outputs), to=None, **window_attrs(windows), **attrs)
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
        total = None
        if wanted:
            full = (op.extents(x, "input", slice(2, None))[axis] - 1) * window.stride + window.span + extra
            total = full - wanted[axis - len(taps)]
        elif scheme.startswith("SAME"):
            total = window.span + extra - window.stride
        if total is not None:
            window = window.padded_by(total, scheme) if total > 0 else replace(window, before=0, after=total)
        windows[axis] = replace(window, after=window.after - extra)
    return windows


def _conv_transpose(op: Operator) -> Value:
    x, filter_, bias, groups = op.input(), op.input(1), op.optional(2), op["group"]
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


CONVERTERS: dict[str, Converter] = {
    "Conv": lambda op: convolved(op, op.input(), op.input(1), op.optional(2)),
    "ConvTranspose": _conv_transpose,
}
