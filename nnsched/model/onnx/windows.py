"""The windows of convolutions and pools, and the channels-last images that they slide over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnsched.core.errors import require
from nnsched.model.onnx.operator import Operator
from nnsched.model.optimize.movement import expanded, extent, joined, reshaped, squeezed, transposed
from nnsched.model.optimize.values import Value


@dataclass(frozen=True, slots=True)
class Window:
    """Along one axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def padded_by(self, total: int, scheme: str) -> "Window":
        """Of an odd total, SAME_UPPER puts the extra one after, and any other scheme before."""
        before = total // 2 if scheme == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)


def padding_scheme(op: Operator) -> str:
    if op["auto_pad"] is None:
        return "NOTSET"
    return op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def windows_of(op: Operator, taps: Sequence[int]) -> list[Window]:
    """With the explicit padding only."""
    count = len(taps)
    pads = op["pads"] if op["pads"] and padding_scheme(op) == "NOTSET" else [0] * 2 * count
    columns = taps, op["strides"] or [1] * count, op["dilations"] or [1] * count, pads[:count], pads[count:]
    require(
        count and {len(column) for column in columns} == {count},
        f"its window must have {count} axes throughout",
    )
    require(min(map(min, columns[:3])) > 0 and min(pads) >= 0, "its window's sizes must be positive")
    require(
        op["kernel_shape"] in (None, list(taps)), f"kernel_shape must be {list(taps)}, as the weights are"
    )
    return [Window(*each) for each in zip(*columns, strict=True)]


def with_same_padding(x: Value, windows: Sequence[Window], scheme: str) -> tuple[Value, list[Window]]:
    """Padding that depends on an open extent is added to the input, and any other to the windows."""
    result, margins = [], {}
    for axis, (window, dim) in enumerate(zip(windows, x.dims[2:], strict=True), 2):
        if isinstance(dim, int) or window.stride == 1:
            overhang = (dim - 1) % window.stride if isinstance(dim, int) else 0
            window = window.padded_by(max(0, window.span - 1 - overhang), scheme)
        else:
            total = window.span - 1 - (extent(x, axis) - 1).apply("FLOOR_MOD", window.stride)
            margins[axis] = halves(total.apply("MAXIMUM", 0), scheme)
        result.append(window)
    return padded_late(x, margins), result


def halves(total: Value, scheme: str) -> tuple[Value, Value]:
    """As `Window.padded_by`, for a total that only a run knows."""
    before = (total if scheme == "SAME_UPPER" else total + 1) / 2
    return before, total - before


def padded_late(x: Value, margins: Mapping[int, tuple[Value, Value]]) -> Value:
    """With zeros, by amounts that only a run knows."""
    if not margins:
        return x
    pairs = [margins.get(axis, (x.builder.constant(0),) * 2) for axis in range(x.rank)]
    table = reshaped(joined([expanded(each, 0) for pair in pairs for each in pair], 0), (x.rank, 2))
    kept = tuple(None if axis in margins else dim for axis, dim in enumerate(x.type.shape or ()))
    return x.builder.apply_many("PAD", [x], [x.type.with_shape(kept)], paddings=table)[0]


def window_attrs(windows: Sequence[Window]) -> dict[str, Any]:
    """For one or two axes. A line is an image with one row."""
    down, across = [Window(), *windows][-2:]
    sides = {
        "pad_top": down.before,
        "pad_bottom": down.after,
        "pad_left": across.before,
        "pad_right": across.after,
    }
    return {"stride_h": down.stride, "stride_w": across.stride, **sides}


def channels_last(x: Value, axes: int) -> Value:
    """Lines become images with one row."""
    x = transposed(x, (0, *range(2, axes + 2), 1))
    return expanded(x, 1) if axes == 1 else x


def channels_first(image: Value, axes: int) -> Value:
    return transposed(squeezed(image, 1) if axes == 1 else image, (0, axes + 1, *range(1, axes + 1)))
