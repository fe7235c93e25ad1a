"""The ways in which a random model grows. Each takes a value of rank 4, and gives one or more."""

from collections.abc import Callable, Sequence
from typing import Any

from nnsched.model.builder import Value
from nnsched.testing.random_model import RandomModel

Recipe = Callable[[RandomModel, Value], Value | Sequence[Value]]

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 15, 16, 17, 24, 31, 32, 33, 48, 65)
"""Below, at and above the widths of vector registers."""


def _activation(d: RandomModel) -> str:
    return d.pick("none", "none", "relu", "relu1", "relu6")


def _window(d: RandomModel, x: Value, *, dilates: bool) -> tuple[tuple[int, int], dict[str, Any]]:
    """The size of a window, and attributes under which it fits the image."""
    side = d.pick(1, 2, 3, 3, 3, 5)
    size = (side, side) if d.chance(0.8) else (d.between(1, 4), d.between(1, 4))
    dilation = (d.between(1, 3), d.between(1, 2)) if dilates and d.chance(0.15) else (1, 1)
    attrs: dict[str, Any] = {"stride": d.pick(1, 1, 1, 2, (1, 2), (3, 1)), "activation": _activation(d)}
    if dilates:
        attrs["dilation"] = dilation
    fits = all(
        (n - 1) * gap < extent for n, gap, extent in zip(size, dilation, x.type.extents[1:3], strict=True)
    )
    if fits and d.chance(0.25):
        sides = {"pad_top": size[0], "pad_bottom": size[0], "pad_left": size[1], "pad_right": size[1]}
        return size, attrs | {name: d.between(0, taps - 1) for name, taps in sides.items()}
    return size, attrs | {"padding": "valid" if fits and d.chance(0.3) else "same"}


def _convolution(d: RandomModel, x: Value) -> Any:
    size, attrs = _window(d, x, dilates=True)
    weights = d.weights(x, (d.pick(*CHANNELS), *size, x.type.extents[3]), 0, per_channel=d.chance(0.5))
    if d.chance(0.1):
        planes = d.b.conv_2d(
            d.b.transpose(x, perm=(0, 3, 1, 2)), *weights, nchw=True, **attrs, **d.quantization()
        )
        return d.b.transpose(planes, perm=(0, 2, 3, 1))
    return d.b.conv_2d(x, *weights, **attrs, **d.quantization())


def _pointwise(d: RandomModel, x: Value) -> Any:
    weights = d.weights(x, (d.pick(*CHANNELS), 1, 1, x.type.extents[3]), 0, per_channel=d.chance(0.5))
    return d.b.conv_2d(x, *weights, padding="same", activation=_activation(d), **d.quantization())


def _depthwise(d: RandomModel, x: Value) -> Any:
    size, attrs = _window(d, x, dilates=True)
    multiplier = d.pick(1, 1, 1, 2, 3) if x.type.extents[3] < 20 else 1
    weights = d.weights(x, (1, *size, x.type.extents[3] * multiplier), 3, per_channel=d.chance(0.5))
    return d.b.depthwise_conv_2d(x, *weights, depth_multiplier=multiplier, **attrs, **d.quantization())


def _divisor(d: RandomModel, number: int) -> int:
    return d.pick(*[n for n in range(2, 6) if number % n == 0] or [1])


def _grouped(d: RandomModel, x: Value) -> Any:
    size, attrs = _window(d, x, dilates=False)
    groups = _divisor(d, x.type.extents[3])
    shape = (groups * d.between(1, 9), *size, x.type.extents[3] // groups)
    weights = d.weights(x, shape, 0, per_channel=d.chance(0.5))
    return d.b.grouped_conv_2d(x, *weights, groups=groups, **attrs, **d.quantization())


def _transposed(d: RandomModel, x: Value) -> Any:
    shape = (d.between(1, 17), d.between(2, 3), d.between(2, 4), x.type.extents[3])
    weights = d.weights(x, shape, 0, per_channel=d.chance(0.5))
    attrs = {"padding": d.pick("same", "valid"), "stride": d.pick(1, 2), "activation": _activation(d)}
    return d.b.transpose_conv_2d(x, *weights, **attrs, **d.quantization())


def _dense(d: RandomModel, x: Value) -> Any:
    *outer, depth = x.type.extents
    if x.type.size <= 2048 and d.chance(0.5):
        outer, depth = [outer[0], 1, 1], x.type.size // outer[0]
    weights = d.weights(x, (d.pick(*CHANNELS), depth), 0, per_channel=False)
    rows = d.b.fully_connected(x, *weights, activation=_activation(d), **d.quantization())
    return d.b.reshape(rows, shape=(*outer, -1))


def _pool(d: RandomModel, x: Value) -> Any:
    size, attrs = _window(d, x, dilates=False)
    return d.pick(d.b.average_pool_2d, d.b.max_pool_2d)(x, filter=size, **attrs)


def _partner(d: RandomModel, x: Value, free_axis: int | None = None) -> Value:
    """Another value of the same shape, but for one axis. This is where branches meet again."""

    def outline(value: Value) -> list[int]:
        return [extent for axis, extent in enumerate(value.type.extents) if axis != free_axis]

    others = [value for value in d.values[-12:] if value is not x and outline(value) == outline(x)]
    if others:
        return d.take(others)
    return d.new_input(x.type.extents) if len(d.inputs) < 3 else d.constant(x.type.extents)


def _arithmetic(d: RandomModel, x: Value) -> Any:
    broadcast = d.pick((1,), x.type.extents[3:], (*x.type.extents[:3], 1))
    y = _partner(d, x) if d.chance(0.7) else d.constant(broadcast)
    operands = d.pick((x, y), (y, x))
    match d.pick("add", "add", "add", "sub", "mul", "mul", "maximum", "minimum"):
        case "mul":  # Unclamped, a chain of products would soon overflow.
            return d.b.mul(*operands, activation=d.pick("relu1", "relu6"), **d.quantization())
        case "add" | "sub" as name:
            return getattr(d.b, name)(*operands, activation=_activation(d), **d.quantization())
        case name:
            return getattr(d.b, name)(*operands, **d.quantization())


def _residual(d: RandomModel, x: Value) -> Any:
    depth = x.type.extents[3]
    weights = d.weights(x, (depth, *d.pick((1, 1), (3, 3)), depth), 0, per_channel=d.chance(0.5))
    branch = d.b.conv_2d(x, *weights, padding="same", **d.quantization())
    return d.b.add(x, branch, activation=_activation(d), **d.quantization())


def _unary(d: RandomModel, x: Value) -> Any:
    same_range = (
        "relu",
        "relu1",
        "relu6",
        "hard_swish",
        *(() if d.kind.is_quantized else ("abs", "neg", "sin", "elu")),
    )
    ranges = {"logistic": d.fixed(1 / 256, 0), "softmax": d.fixed(1 / 256, 0), "tanh": d.fixed(1 / 128, 128)}
    name = d.pick(*same_range, *ranges)
    return getattr(d.b, name)(x, **ranges.get(name, {}))


def _prelu(d: RandomModel, x: Value) -> Any:
    return d.b.prelu(x, d.constant(x.type.extents[3:], spread=0.3), **d.quantization())


def _reduction(d: RandomModel, x: Value) -> Any:
    reduce = d.pick(d.b.mean, d.b.mean, d.b.reduce_max, d.b.reduce_min)
    return reduce(x, axes=d.pick((1, 2), (1,), (2,), (3,)), keep_dims=True)


def _concatenation(d: RandomModel, x: Value) -> Any:
    axis = d.pick(1, 2, 3, 3, 3)
    return d.b.concatenation(x, _partner(d, x, axis), axis=axis)


def _split(d: RandomModel, x: Value) -> Any:
    axis = d.between(1, 3)
    return d.b.split(x, axis=axis, num_splits=_divisor(d, x.type.extents[axis]))


def _slice(d: RandomModel, x: Value) -> Any:
    begin = [d.between(0, extent // 3) for extent in x.type.extents]
    return d.b.strided_slice(x, begin=begin, end=x.type.extents, strides=[d.pick(1, 1, 2) for _ in begin])


def _pad(d: RandomModel, x: Value) -> Any:
    return d.b.pad(x, paddings=[(d.between(0, most), d.between(0, most)) for most in (0, 2, 2, d.pick(0, 3))])


def _resize(d: RandomModel, x: Value) -> Any:
    resize = d.pick(d.b.resize_bilinear, d.b.resize_nearest_neighbor)
    sampling = d.pick({}, {}, {"align_corners": True}, {"half_pixel_centers": True})
    return resize(x, height=d.between(2, 12), width=d.between(2, 12), **sampling)


def _rearrangement(d: RandomModel, x: Value) -> Any:
    batch, height, width, depth = x.type.extents
    match d.between(0, 3):
        case 0:
            return d.b.reshape(x, shape=(batch, width, height, depth))
        case 1:
            return d.b.reverse(x, axes=d.between(1, 3))
        case 2 if depth % 4 == 0:
            return d.b.depth_to_space(x, block_size=2)
        case _:
            return d.b.transpose(x, perm=d.pick((0, 2, 1, 3), (0, 3, 1, 2), (0, 1, 3, 2)))


SHRINKING: tuple[Recipe, ...] = (_pool, _reduction, _slice)
RECIPES: tuple[Recipe, ...] = (
    *SHRINKING,
    *(_convolution, _convolution, _pointwise, _depthwise, _depthwise, _grouped, _transposed, _dense),
    *(_arithmetic, _arithmetic, _arithmetic, _residual, _unary, _unary, _unary, _prelu),
    *(_concatenation, _split, _pad, _resize, _rearrangement),
)
"""One that is listed twice is twice as likely."""
