"""Operators that rescale each element by a statistic."""

from collections.abc import Callable, Sequence

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator, at_least_float32, widening
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.optimize.movement import (
    cast,
    expanded,
    extent,
    moved_axis,
    reshaped,
    reshaped_by,
    shape,
    squeezed,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis


def _by_channel(vector: Value, like: Value) -> Value:
    """Before opset 9 there may be a number for each position as well."""
    return cast(expanded(vector, *range(vector.rank, like.rank - 1)), like.kind)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the differences from it, and the variance."""
    mean = x.apply("MEAN", axes=axes, keep_dims=1)
    centred = x - mean
    return mean, centred, (centred * centred).apply("MEAN", axes=axes, keep_dims=1)


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    _, centred, variance = _moments(x, axes)
    return centred * (variance + epsilon).apply("RSQRT")


def _batch(op: Operator) -> list[Value]:
    x, *parameters = op.inputs
    scale, bias, mean, variance = (cast(each, x.kind) for each in parameters)
    require(op["spatial"] == 0 or scale.rank == 1, f"scale must have rank 1, but is {scale.type}")
    running, momentum = [], op["momentum"]
    if op["training_mode"]:
        axes = (0, *range(2, x.rank))
        mean, _, variance = _moments(x, axes)
        mean, variance = (squeezed(each, *axes) for each in (mean, variance))
        for old, new in zip(parameters[2:], (mean, variance), strict=True):
            running.append(old * momentum + cast(new, old.kind) * (1 - momentum))
    factor = scale / (variance + op["epsilon"]).apply("SQRT")
    return [x * _by_channel(factor, x) + _by_channel(bias - mean * factor, x), *running]


def _instance(op: Operator) -> Value:
    x, scale, bias = op.inputs
    require(x.rank >= 3, f"the input must have at least three axes, but is {x.type}")
    return _standardized(x, range(2, x.rank), op["epsilon"]) * _by_channel(scale, x) + _by_channel(bias, x)


def _group(op: Operator) -> Value | None:
    """Before opset 21 the scale and bias were by group, which the function body has."""
    (x, scale, bias), groups = op.inputs, op["num_groups"]
    if op.version < 21:
        return None
    (channels,) = op.extents(x, "number of channels", slice(1, 2))
    require(groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} equal groups")
    grouped = reshaped(x, (x.dims[0], groups, channels // groups, *x.dims[2:]))
    unit = reshaped(_standardized(grouped, range(2, grouped.rank), op["epsilon"]), x.dims)
    return unit * _by_channel(scale, x) + _by_channel(bias, x)


def _layer(op: Operator) -> list[Value]:
    x, scale, bias, epsilon = op.input(), op.input(1), op.optional(2), op["epsilon"]
    axes = range(normalized_axis(op["axis"], x.rank), x.rank)
    whole = len(axes) == scale.rank and scale.type.is_static and (not bias or bias.dims == scale.dims)
    pairs = zip(x.dims[axes[0] :], scale.dims, strict=False)
    if whole and all(dim == own or (own != 1 and not isinstance(dim, int)) for dim, own in pairs):
        y = x.apply("LAYER_NORMALIZATION", scale, bias, epsilon=epsilon)
    else:
        op.widen()
        x, scale, bias = op.input(), op.input(1), op.optional(2)
        y = _standardized(x, axes, epsilon) * scale
        y = y + bias if bias else y
    if not op.wants(1) and not op.wants(2):
        return [y]
    mean, _, variance = _moments(at_least_float32(x), axes)
    return [y, *(cast(each, Kind.FLOAT32) for each in (mean, (variance + epsilon).apply("RSQRT")))]


def inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return ((x * x).apply("MEAN", axes=axes, keep_dims=1) + epsilon).apply("RSQRT")


def rms_normalization(op: Operator) -> Value:
    """The result has the scale's type."""
    x, scale = op.input(), op.input(1)
    axes = range(normalized_axis(op["axis"], x.rank), x.rank)
    pairs = zip(x.dims[axes[0] :], scale.dims, strict=False)
    whole = len(axes) == scale.rank and scale.type.is_static and x.kind is scale.kind
    if whole and all(dim == own or (own != 1 and not isinstance(dim, int)) for dim, own in pairs):
        return x.apply("RMS_NORMALIZATION", scale, epsilon=op["epsilon"])
    x = at_least_float32(x)
    return cast(x * inverse_rms(x, axes, op["epsilon"]) * cast(scale, x.kind), scale.kind)


def _mean_variance(op: Operator) -> Value:
    """Its function body subtracts the squared mean from the mean square, which cancels."""
    _, centred, variance = _moments(op.input(), op["axes"])
    return centred / (variance.apply("SQRT") + 1e-9)


def _lp(op: Operator) -> Value:
    x, power = op.input(), op["p"]
    require(power in (1, 2), f"p must be 1 or 2, not {power}")
    sums = (x.apply("ABS") if power == 1 else x * x).apply("REDUCE_SUM", axes=(op["axis"],), keep_dims=True)
    return x / sums.test("EQUAL", 0).select(1, sums if power == 1 else sums.apply("SQRT"))


def _local_response(op: Operator) -> Value:
    size = op["size"]
    support(size % 2, "LRN of an even size")
    terms = {"radius": size // 2, "bias": op["bias"], "alpha": op["alpha"] / size, "beta": op["beta"]}
    return moved_axis(moved_axis(op.input(), 1, -1).apply("LOCAL_RESPONSE_NORMALIZATION", **terms), -1, 1)


def _hardmax(x: Value, axis: int) -> Value:
    axis = normalized_axis(axis, x.rank)
    best = expanded(x.apply("ARGMAX", to=Kind.INT64, axis=axis, to_scalar=True), axis)
    return cast(best.test("EQUAL", expanded(positions(extent(x, axis)), *range(1, x.rank - axis))), x.kind)


def _along_axis(function: Callable[[Value, int], Value]) -> Converter:
    """Before opset 13, the axis and all those after it count as one."""

    def convert(op: Operator) -> Value:
        x, axis = op.input(), op["axis"]
        if x.known_dims is not None:
            axis = normalized_axis(axis, x.rank) - x.rank
        if op.version >= 13 or axis == -1:
            return function(x, axis)
        rows = reshaped_by(x, (0,) * (x.rank + axis) + (-1,), copy_zeros=True)
        return reshaped_by(function(rows, -1), shape(x))

    return convert


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": widening(_batch),
    "InstanceNormalization": widening(_instance),
    "GroupNormalization": widening(_group),
    "LayerNormalization": _layer,
    "RMSNormalization": rms_normalization,
    "LpNormalization": widening(_lp),
    "MeanVarianceNormalization": widening(_mean_variance),
    "LRN": _local_response,
    "Softmax": _along_axis(lambda x, axis: x.apply("SOFTMAX", axis=axis)),
    "LogSoftmax": _along_axis(lambda x, axis: x.apply("LOG_SOFTMAX", axis=axis)),
    "Hardmax": _along_axis(_hardmax),
}
