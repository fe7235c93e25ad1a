"""The windows of convolutions and pools, and the channels-last images that they slide over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnsched.core.errors import require
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Operator
from nnsched.model.optimize.extents import Dim
from nnsched.model.optimize.movement import expanded, squeezed, transposed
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


def with_same_padding(op: Operator, windows: Sequence[Window], dims: Sequence[Dim]) -> list[Window]:
    scheme, result = padding_scheme(op), []
    for window, dim in zip(windows, dims, strict=True):
        if scheme.startswith("SAME"):
            support(isinstance(dim, int) or window.stride == 1, f"{scheme} with strides on unknown extents")
            overhang = (dim - 1) % window.stride if isinstance(dim, int) else 0
            window = window.padded_by(max(0, window.span - 1 - overhang), scheme)
        result.append(window)
    return result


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
