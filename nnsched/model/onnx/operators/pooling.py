"""Pools: NNAPI's where they express the operator, and otherwise one axis at a time."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator, widening
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.onnx.windows import (
    Window,
    channels_first,
    channels_last,
    padding_scheme,
    window_attrs,
    windows_of,
)
from nnsched.model.optimize.extents import shape_of
from nnsched.model.optimize.movement import cast, padded, reshaped_by, shape, transposed
from nnsched.model.optimize.values import Value
from nnsched.ops.families.line_pooling import Alignment, Statistic
from nnsched.ops.windows import Padding


def _pooled(op: Operator, x: Value, statistic: Statistic) -> Value:
    windows = windows_of(op, op["kernel_shape"])
    if result := _planar(op, x, statistic, windows):
        return result
    for axis, window in enumerate(windows, 2):
        (x,) = _along(op, x, axis, window, statistic, [x.kind])
    return x


def _planar(op: Operator, x: Value, statistic: Statistic, windows: Sequence[Window]) -> Value | None:
    scheme, counts_padding = padding_scheme(op), statistic is Statistic.MEAN_WITH_PADDING
    # Rounding up is the same as padding further, if the last window then still covers some input.
    extra = [each.stride - 1 if op["ceil_mode"] and scheme == "NOTSET" else 0 for each in windows]
    plain = all(
        each.dilation == 1 and max(each.before, each.after + more) < each.taps
        for each, more in zip(windows, extra, strict=True)
    )
    unusual = (
        scheme == "SAME_LOWER" or (scheme == "SAME_UPPER" and counts_padding) or statistic is Statistic.SUM
    )
    if len(windows) > 2 or not plain or unusual:
        return None
    if counts_padding:
        x = padded(x, {axis: (each.before, each.after) for axis, each in enumerate(windows, 2)})
        windows = [replace(each, before=0, after=0) for each in windows]
    windows = [replace(each, after=each.after + more) for each, more in zip(windows, extra, strict=True)]
    attrs = {"filter_h": [Window(), *windows][-2].taps, "filter_w": windows[-1].taps, **window_attrs(windows)}
    attrs["padding"] = Padding.SAME if scheme == "SAME_UPPER" else None
    image = channels_last(x, len(windows))
    kind = "MAX_POOL_2D" if statistic is Statistic.MAX else "AVERAGE_POOL_2D"
    result = (
        image.apply(kind, **attrs)
        if x.kind.is_float
        else cast(cast(image, Kind.FLOAT32).apply(kind, **attrs), x.kind)
    )
    return channels_first(result, len(windows))


def _along(
    op: Operator, x: Value, axis: int, window: Window, statistic: Statistic, to: list[Kind]
) -> list[Value]:
    scheme = padding_scheme(op)
    alignment = Alignment[scheme] if scheme.startswith("SAME") else Alignment.EXPLICIT
    options = {
        "statistic": statistic,
        "alignment": alignment,
        "ceil": bool(op["ceil_mode"]) and scheme == "NOTSET",
    }
    return op.builder.apply_many("POOL_1D", [x], to, axis=axis, **asdict(window), **options)


def _max_pool(op: Operator) -> list[Value]:
    x, column_major = op.input(), op["storage_order"]
    if not op.wants(1):
        return [_pooled(op, x, Statistic.MAX)]
    order = (0, 1, *reversed(range(2, x.rank))) if column_major else range(x.rank)
    count = shape(x).reduced("REDUCE_PROD", [0])
    places = transposed(reshaped_by(positions(count), shape(transposed(x, order))), order)
    for axis, window in reversed(list(enumerate(windows_of(op, op["kernel_shape"]), 2))):
        x, chosen = _along(op, x, axis, window, Statistic.MAX, [x.kind, Kind.INT64])
        places = places.apply("GATHER_ELEMENTS", chosen, axis=axis)
    return [x, places]


def _average_pool(op: Operator) -> Value:
    # ONNX's own cases and ONNX Runtime divide such a pool's last window by different counts.
    disputed = op["count_include_pad"] and op["ceil_mode"] and max(op["dilations"] or [1]) > 1
    support(not disputed, "AveragePool with dilations, ceil_mode and count_include_pad together")
    if len(op["kernel_shape"]) > 2 or max(op["dilations"] or [1]) > 1:
        op.widen()
    return _pooled(op, op.input(), Statistic.MEAN_WITH_PADDING if op["count_include_pad"] else Statistic.MEAN)


def _max_unpool(op: Operator) -> Value:
    x, places, windows = op.input(), op.input(1), windows_of(op, op["kernel_shape"])
    ends = [0, 0, *(each.taps - each.stride - each.before - each.after for each in windows)]
    target = op.optional(2) or shape(x) * [1, 1, *(each.stride for each in windows)] + ends
    zeros = filled(target.apply("REDUCE_PROD", axes=(0,), keep_dims=True), x.like(0))
    flat = zeros.apply("SCATTER_ELEMENTS", *(reshaped_by(each, (-1,)) for each in (places, x)))
    return reshaped_by(flat, target)


def _roi_align(op: Operator) -> Value:
    image, regions = transposed(op.input(), (0, 2, 3, 1)), op.input(1)
    grid = op.version >= 16 and op.choice("coordinate_transformation_mode", "half_pixel", "output_half_pixel")
    height, width = op["output_height"], op["output_width"]
    (result,) = op.builder.apply_many(
        "ROI_SAMPLE",
        [image, regions, op.input(2)],
        [image.type.with_shape(shape_of((regions.dims[0], height, width, image.dims[3])))],
        height=height,
        width=width,
        half_pixel=grid == "half_pixel",
        maximum=op.choice("mode", "avg", "max") == "max",
        scale=op["spatial_scale"],
        samples=op["sampling_ratio"],
    )
    return transposed(result, (0, 3, 1, 2))


def _powers(op: Operator) -> Value:
    return op.input().apply("ABS").apply("POW", op["p"])


def _global(kind: str, x: Value) -> Value:
    return x.apply(kind, axes=range(2, x.rank), keep_dims=True)


CONVERTERS: dict[str, Converter] = {
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "RoiAlign": _roi_align,
    "AveragePool": _average_pool,
    "LpPool": widening(lambda op: _pooled(op, _powers(op), Statistic.SUM).apply("POW", 1 / op["p"])),
    "GlobalMaxPool": lambda op: _global("REDUCE_MAX", op.input()),
    "GlobalAveragePool": lambda op: _global("MEAN", op.input()),
    "GlobalLpPool": widening(lambda op: _global("REDUCE_SUM", _powers(op)).apply("POW", 1 / op["p"])),
}
