"""What convolutions and dense layers share: their inputs are data, weights and an optional bias."""

import math

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, L4, FeatureLevel
from nnsched.graph.quantization import scales
from nnsched.graph.types import Array
from nnsched.ops.numeric import (
    F16,
    F32,
    F64,
    I32,
    I64,
    QC8,
    QI8,
    QS8,
    QS16,
    QU8,
    activation_range,
    store_activated,
)
from nnsched.ops.signature import Call, Types


def weighted_types(*, per_channel: bool = True) -> tuple[Types, ...]:
    """`per_channel` says whether NNAPI accepts per-channel weights; nnsched always does."""
    return (
        Types((F32, F32, F32), (F32,), L1),
        Types((F16, F16, F16), (F16,), L3),
        Types((QU8, QU8, I32), (QU8,), L1),
        Types((QU8, QC8, I32), (QU8,), L3 if per_channel else None),
        Types((QI8, QI8, I32), (QI8,), L4),
        Types((QI8, QC8, I32), (QI8,), L4 if per_channel else None),
        *(Types((QS16, weights, bias), (QS16,), None) for weights in (QI8, QC8) for bias in (I64, I32)),
        *(Types((F32, weights, F32), (F32,), None) for weights in (QI8, QS8, QC8, QU8)),  # Hybrid.
        *(Types((kind,) * 3, (kind,), None) for kind in (I32, F64)),
    )


def check_weights(call: Call, channel_axis: int) -> None:
    data, weights, bias = call.input(0), call.input(1), call.inputs[2]
    if weights.channels is not None:
        require(
            weights.channels.axis == channel_axis, f"the weights' scales must lie along axis {channel_axis}"
        )
    elif bias is not None and bias.scale and data.kind.is_quantized:
        product = data.scale * weights.scale
        # Converters round the three scales separately, so the error is judged against the output's step.
        close = math.isclose(bias.scale, product, rel_tol=1e-3, abs_tol=0.02 * call.output.scale)
        require(
            close, f"the bias's scale must be that of input times weights, {product:g}, not {bias.scale:g}"
        )


def weighted_level(call: Call) -> FeatureLevel:
    """Early drivers can only scale a sum down."""
    return (
        L3
        if call.input().kind is QU8 and call.output.scale <= call.input(0).scale * call.input(1).scale
        else L1
    )


def check_bias(call: Call, channels: int) -> None:
    activation_range(call)
    bias = call.inputs[2]
    require(
        bias is None or bias.shape == (channels,), f"the bias must have shape [{channels}], but is {bias}"
    )


def factors(call: Call, data: Array, weights: Array) -> tuple[Array, Array]:
    """Data and weights to multiply. Quantised ones stay whole numbers, so that their sums are exact."""
    exact = np.float32 if call.input().kind in (F32, F16) else np.float64
    return data.astype(exact) - call.input(0).zero_point, weights.astype(exact) - call.input(1).zero_point


def finish(call: Call, sums: Array, bias: Array | None) -> Array:
    """The output for sums of products of `factors`, whose last axis is the output channel."""
    data, weights = call.input(0), call.input(1)
    scale = scales(weights, weights.rank or 0).reshape(-1) if weights.kind.is_quantized else np.float32(1)
    offset = 0 if bias is None else bias.astype(sums.dtype)
    values = (sums + offset) * (data.scale * scale) if data.kind.is_quantized else sums * scale + offset
    return store_activated(values, call)
