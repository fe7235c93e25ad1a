"""The transpose of a convolution, in which each input pixel adds a copy of the filter to the output."""

from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, FeatureLevel
from nnsched.graph.sizes import Size
from nnsched.graph.types import Array, Extents
from nnsched.ops.calls import is_concrete
from nnsched.ops.numeric import ACTIVATION
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait
from nnsched.ops.weighted import check_bias, check_weights, factors, finish, weighted_types
from nnsched.ops.windows import (
    EXPLICIT,
    LAYOUT,
    PADDING,
    STRIDES,
    Padding,
    Sweep,
    explicit_padding,
    from_nhwc,
    layout_shape,
    nhwc_shape,
    sweep,
    to_nhwc,
)


@dataclass(frozen=True, slots=True)
class TransposedConvolution:
    """The sweeps are those of the forward convolution: their source is our output, their target our input."""

    batch: int
    down: Sweep
    across: Sweep
    inputs: int
    outputs: int

    @property
    def output_shape(self) -> Extents:
        return self.batch, self.down.source, self.across.source, self.outputs


def geometry(call: Call) -> TransposedConvolution:
    batch, rows, columns, depth = nhwc_shape(call)
    channels, height, width, filter_depth = filter_ = call.shape(1)
    require(all(extent > 0 for extent in (rows, columns, *filter_)), "only the batch may be empty")
    require(filter_depth == depth, f"a filter of {list(filter_)} does not fit {depth} input channels")
    check_bias(call, channels)
    down, across = _reversed_sweep(call, "h", rows, height), _reversed_sweep(call, "w", columns, width)
    return TransposedConvolution(batch, down, across, filter_depth, channels)


def _reversed_sweep(call: Call, axis: str, inputs: int, taps: int) -> Sweep:
    stride, (before, after) = call[f"stride_{axis}"], explicit_padding(call, axis)
    require(stride > 0, f"stride_{axis} must be positive, not {stride}")
    # Negative padding at the end is allowed: it lengthens the output.
    require(before >= 0, f"padding must not be negative at the start, but is {before}")
    same = call["padding"] == Padding.SAME
    outputs = inputs * stride if same else (inputs - 1) * stride + taps - before - after
    if call["output_shape"] is not None:
        outputs = _requested_extent(call, axis)
    require(outputs > 0, f"the output must have a positive extent, not {outputs}")
    if call["padding"] is not None:
        before = sweep(call, axis, outputs, taps).before
    return Sweep(outputs, inputs, taps, stride, 1, before)


def _requested_extent(call: Call, axis: str) -> int:
    """The batch and the channels in `output_shape` are ignored, so that one model serves any batch."""
    shape = call["output_shape"]
    flat = len(shape) == 4 and all(isinstance(extent, int | Size) for extent in shape)
    require(flat, "output_shape must be a list of four extents")
    extent: int = shape[("nchw" if call["nchw"] else "nhwc").index(axis)]
    return extent


def _level(call: Call) -> FeatureLevel | None:
    """NNAPI derives only the padding from `output_shape`, so it cannot reach every shape."""
    if call["padding"] is None or not is_concrete(call):
        return L1
    shape, same = geometry(call), call["padding"] == Padding.SAME
    reached = (
        -(-each.source // each.stride) == each.target
        if same
        else each.source == (each.target - 1) * each.stride + each.taps
        for each in (shape.down, shape.across)
    )
    return L1 if all(reached) else None


def _scatter(call: Call, image: Array, filter_: Array, bias: Array | None) -> Array:
    shape = geometry(call)
    image, filter_ = factors(call, to_nhwc(call, image), filter_)
    sums = np.zeros(shape.output_shape, image.dtype)
    for row, from_rows, to_rows in shape.down.overlaps():
        for column, from_columns, to_columns in shape.across.overlaps():
            sums[:, to_rows, to_columns] += image[:, from_rows, from_columns] @ filter_[:, row, column].T
    return from_nhwc(call, finish(call, sums, bias))


SIGNATURES = (
    Signature(
        name="TRANSPOSE_CONV_2D",
        size_attrs=("output_shape",),
        traits=Trait.LAYER,
        inputs="input filter bias?",
        ranks={"input": 4, "filter": 4, "bias": 1},
        attrs={**PADDING, "output_shape": Attr(Param.INTS, None), **STRIDES, **ACTIVATION, **LAYOUT},
        types=weighted_types(),
        forms=[
            Form(f"input filter bias {padding} stride_w stride_h activation nchw", L3)
            for padding in (EXPLICIT, "output_shape padding")
        ],
        check=lambda call: check_weights(call, channel_axis=0),
        level=_level,
        shapes=lambda call: [layout_shape(call, geometry(call).output_shape)],
        reference=_scatter,
        work=lambda call: call.input().size * call.input(1).size // call.shape(1)[3],
    ),
)
