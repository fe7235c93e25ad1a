"""Sliding windows over images, and the two layouts that images come in."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.graph.sizes import divide_up, larger
from nnsched.graph.types import Array, Extents
from nnsched.ops.signature import Attr, Call, Param


class Padding(IntEnum):
    """NNAPI's padding schemes."""

    SAME = 1
    VALID = 2


LAYOUT = {"nchw": Attr(Param.BOOL, False)}
STRIDES = {"stride_w": Attr(Param.INT, 1), "stride_h": Attr(Param.INT, 1)}
DILATIONS = {"dilation_w": Attr(Param.INT, 1), "dilation_h": Attr(Param.INT, 1)}
EXPLICIT = "pad_left pad_right pad_top pad_bottom"
PADDING = {"padding": Attr(Param.INT, None), **dict.fromkeys(EXPLICIT.split(), Attr(Param.INT, 0))}
"""A scheme in `padding`, or else the four explicit amounts."""


def nhwc_shape(call: Call, position: int = 0) -> Extents:
    shape = call.shape(position)
    return (shape[0], shape[2], shape[3], shape[1]) if call["nchw"] else shape


def layout_shape(call: Call, nhwc: Extents) -> Extents:
    return (nhwc[0], nhwc[3], nhwc[1], nhwc[2]) if call["nchw"] else nhwc


def to_nhwc(call: Call, image: Array) -> Array:
    return image.transpose(0, 2, 3, 1) if call["nchw"] else image


def from_nhwc(call: Call, image: Array) -> Array:
    return image.transpose(0, 3, 1, 2) if call["nchw"] else image


@dataclass(frozen=True, slots=True)
class Sweep:
    """A window's path along one axis: tap t of output i reads input `i*stride + t*dilation - before`."""

    source: int
    target: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def after(self) -> int:
        """How far the last window reaches past the source."""
        return larger(
            0,
            (self.target - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.source,
        )

    def overlaps(self) -> Iterator[tuple[int, slice, slice]]:
        """For each tap that reads any input: the tap, the outputs for which it does, and their inputs."""
        nearest = max(0, -(((self.target - 1) * self.stride - self.before) // self.dilation))
        farthest = min(self.taps, (self.source - 1 + self.before) // self.dilation + 1)
        for tap in range(nearest, farthest):
            shift = tap * self.dilation - self.before
            first = max(0, -(shift // self.stride))
            last = min(self.target - 1, (self.source - 1 - shift) // self.stride)
            if first <= last:
                inputs = slice(first * self.stride + shift, last * self.stride + shift + 1, self.stride)
                yield tap, slice(first, last + 1), inputs

    def bounds(self) -> tuple[Array, Array]:
        """Where each output's undilated window starts and stops in the input, without the padding."""
        starts = np.arange(self.target) * self.stride - self.before
        return np.maximum(starts, 0), np.minimum(starts + self.taps, self.source)

    def reduce(self, combine: np.ufunc, values: Array, axis: int) -> Array:
        """Combines the values in each window along an axis. No window may lie wholly in the padding."""
        # reduceat works from each index to the next, and needs an element at the last stop too.
        extended = np.concatenate([values, values.take([0], axis)], axis)
        windows_and_gaps = combine.reduceat(extended, np.column_stack(self.bounds()).ravel(), axis)
        return windows_and_gaps.take(np.arange(self.target) * 2, axis)


def sweeps(call: Call, height: int, width: int) -> tuple[Sweep, Sweep]:
    """How a window of that size moves down and across the call's first input."""
    _, rows, columns, _ = nhwc_shape(call)
    return sweep(call, "h", rows, height), sweep(call, "w", columns, width)


def explicit_padding(call: Call, axis: str) -> tuple[int, int]:
    return (call["pad_top"], call["pad_bottom"]) if axis == "h" else (call["pad_left"], call["pad_right"])


def sweep(call: Call, axis: str, source: int, taps: int) -> Sweep:
    """How a window moves along an extent, by the call's attributes for the axis "h" or "w"."""
    padding = explicit_padding(call, axis)
    stride, dilation = call[f"stride_{axis}"], call.attrs.get(f"dilation_{axis}", 1)
    require(taps > 0, f"the window must have a positive size, not {taps}")
    require(stride > 0, f"stride_{axis} must be positive, not {stride}")
    require(dilation > 0, f"dilation_{axis} must be positive, not {dilation}")
    require(all(each >= 0 for each in padding), f"padding must not be negative, but is {padding}")
    require(
        all(each < 2**31 for each in (taps, stride, dilation, *padding)),
        "a window's sizes must fit in 32 bits",
    )
    span = (taps - 1) * dilation + 1
    if call["padding"] is not None:
        require(call["padding"] in set(Padding), f"there is no padding scheme {call['padding']}")
        require(padding == (0, 0), "give either a padding scheme or explicit padding, not both")
        if call["padding"] == Padding.SAME:
            total = larger(0, (divide_up(source, stride) - 1) * stride + span - source)
            padding = total // 2, total - total // 2
    if source == 0 or source + sum(padding) < span:
        raise BadDataError(f"a window of {span} does not fit an extent of {source}, padded by {padding}")
    is_same = call["padding"] == Padding.SAME
    target = divide_up(source, stride) if is_same else (source + sum(padding) - span) // stride + 1
    return Sweep(source, target, taps, stride, dilation, padding[0])
