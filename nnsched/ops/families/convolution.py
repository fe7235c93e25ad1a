"""Convolutions that slide a filter over an image: plain, depthwise and grouped."""

from dataclasses import dataclass, replace

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import ACTIVATION
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait
from nnsched.ops.weighted import check_bias, check_weights, factors, finish, weighted_level, weighted_types
from nnsched.ops.windows import (
    DILATIONS,
    EXPLICIT,
    LAYOUT,
    PADDING,
    STRIDES,
    Sweep,
    from_nhwc,
    layout_shape,
    nhwc_shape,
    sweeps,
    to_nhwc,
)


@dataclass(frozen=True, slots=True)
class Convolution:
    """Each group maps `group_inputs` consecutive channels to `group_outputs` consecutive ones."""

    batch: int
    down: Sweep
    across: Sweep
    groups: int
    group_inputs: int
    group_outputs: int

    @property
    def output_shape(self) -> Extents:
        return self.batch, self.down.target, self.across.target, self.groups * self.group_outputs


def geometry(call: Call) -> Convolution:
    batch, _, _, depth = nhwc_shape(call)
    filter_ = call.shape(1)
    require(depth > 0 and min(filter_) > 0, "the filter and the input's channels must not be empty")
    if "depth_multiplier" in call.attrs:
        groups, inputs, channels = int(depth), 1, filter_[3]
        fits = filter_[0] == 1 and channels == depth * call["depth_multiplier"]
    else:
        groups, inputs, channels = call.attrs.get("groups", 1), filter_[3], filter_[0]
        fits = groups > 0 and filter_[3] * groups == depth and channels % groups == 0
    require(fits, f"a filter of {list(filter_)} does not fit {depth} input channels in {groups} groups")
    check_bias(call, channels)
    return Convolution(batch, *sweeps(call, *filter_[1:3]), groups, inputs, channels // groups)


def filter_by_output(call: Call, filter_: Array) -> Array:
    """The filter as [output channel, row, column, input channel within the group]."""
    return filter_.transpose(3, 1, 2, 0) if "depth_multiplier" in call.attrs else filter_


def _convolve(call: Call, image: Array, filter_: Array, bias: Array | None) -> Array:
    shape = geometry(call)
    image, filter_ = factors(call, to_nhwc(call, image), filter_by_output(call, filter_))
    image = image.reshape(*image.shape[:3], shape.groups, shape.group_inputs)
    filter_ = filter_.reshape(shape.groups, shape.group_outputs, *filter_.shape[1:])
    sums = np.zeros((*shape.output_shape[:3], shape.groups, shape.group_outputs), image.dtype)
    for row, to_rows, from_rows in shape.down.overlaps():
        for column, to_columns, from_columns in shape.across.overlaps():
            patch, tap = image[:, from_rows, from_columns], filter_[:, :, row, column]
            if shape.group_inputs == 1:
                sums[:, to_rows, to_columns] += patch * tap[..., 0]
            else:
                sums[:, to_rows, to_columns] += np.einsum("nyxgi,goi->nyxgo", patch, tap, optimize=True)
    return from_nhwc(call, finish(call, sums.reshape(shape.output_shape), bias))


def _work(call: Call) -> int:
    shape = geometry(call)
    return call.output.size * shape.down.taps * shape.across.taps * shape.group_inputs


def _forms(own: str) -> list[Form]:
    return [
        Form(f"input filter bias {padding} stride_w stride_h {own} activation {optional}", level)
        for padding in (EXPLICIT, "padding")
        for optional, level in (("", L1), ("nchw", L3), ("nchw dilation_w dilation_h", L3))
    ]


CONV_2D = Signature(
    name="CONV_2D",
    traits=Trait.CONVOLUTION | Trait.LAYER,
    inputs="input filter bias?",
    ranks={"input": 4, "filter": 4, "bias": 1},
    attrs={**PADDING, **STRIDES, **ACTIVATION, **LAYOUT, **DILATIONS},
    types=weighted_types(),
    forms=_forms(""),
    check=lambda call: check_weights(call, channel_axis=0),
    level=weighted_level,
    shapes=lambda call: [layout_shape(call, geometry(call).output_shape)],
    reference=_convolve,
    work=_work,
)

SIGNATURES = (
    CONV_2D,
    replace(
        CONV_2D,
        name="DEPTHWISE_CONV_2D",
        traits=Trait.CONVOLUTION | Trait.LAYER,
        attrs={**CONV_2D.attrs, "depth_multiplier": Attr(Param.INT, 1)},
        forms=_forms("depth_multiplier"),
        check=lambda call: check_weights(call, channel_axis=3),
    ),
    replace(
        CONV_2D,
        name="GROUPED_CONV_2D",
        traits=Trait.CONVOLUTION | Trait.LAYER,
        attrs={**CONV_2D.attrs, "groups": Attr(Param.INT)},
        forms=[
            Form(f"input filter bias {padding} stride_w stride_h groups activation nchw", L3)
            for padding in (EXPLICIT, "padding")
        ],
    ),
)
