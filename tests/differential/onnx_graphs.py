"""Random ONNX graphs, made of the patterns that the optimiser rewrites and of their near misses.

Extents come from short lists, so that after a few hundred graphs hardly any needs a new kernel.
"""

import math

import numpy as np
from onnx import TensorProto

from tests.differential import onnx_shapes
from tests.differential.onnx_trace import OnnxTrace
from tests.differential.trace import needs

_CHANNELS = 1, 3, 4, 8, 20


def generate(seed):
    g = OnnxTrace(seed)
    rank, is_open = g.pick(2, 3, 3, 4, 4, 4), g.chance(0.65)
    long_axis = g.rng.randrange(rank)

    def extents(axis):
        if not (is_open and g.chance(0.45)):
            return [g.pick(1, 2, 3, 4, 6, 8, *[20] * (axis == long_axis))] * g.runs
        unusual = [*[9, 17, 32, 50] * (axis == long_axis), *[0] * g.may_be_empty]
        return g.rng.sample([1, 2, 3, 4, 5, 6, *unusual], g.runs)

    g.grow(g.input(list(zip(*map(extents, range(rank)), strict=True))), MOTIFS)
    return g


def nearly(g, number):
    return number * g.pick(1.01, -1.0, 2.0) if g.chance(0.08) else number


def either_way(g, kind, first, second):
    return g(kind, *g.pick((first, second), (second, first)))


def operand(g, x):
    """A constant or an input that broadcasts with the value."""
    if g.chance(0.15):
        return g.input([array.shape for array in x.arrays])
    numbers = g.numbers.uniform(0.5, 2, g.broadcastable(x)) * np.array(g.pick(1, 1, -1, 100, 0.01))
    numbers = np.array(np.full_like(numbers, g.pick(0, 1, 2)) if g.chance(0.15) else numbers)
    if g.has_extremes and g.chance(0.25):
        numbers.flat[0] = g.extreme()
    return g.constant(numbers)


def arithmetic(g, x):
    kind, other = g.pick("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"), operand(g, x)
    return g(kind, other, x) if g.chance(0.25) else g(kind, x, other)


def residual(g, x):
    return either_way(g, g.pick("Add", "Add", "Sub", "Mul", "Max"), x, g.partner(x))


def folded(g, x):
    constant = g.pick(arithmetic, activation, reduction)(g, g.weights(*g.broadcastable(x)))
    return g("Add", x, constant)


def activation(g, x):
    kinds = "Relu Relu Relu LeakyRelu Sigmoid Tanh Elu Softplus HardSigmoid HardSwish Erf Gelu Abs Neg Exp"
    return g(g.pick(*kinds.split(), "Floor", "Round", "Sqrt", "Reciprocal", "Log"), x)


def clip(g, x):
    largest = float(np.finfo(g.dtype).max)
    bounds = (
        (0.0, 6.0),
        (-1.0, 1.0),
        (0.0, 1.0),
        (0.0, math.inf),
        (0.0, largest),
        (-largest, largest),
        (2.0, 1.0),
    )
    return g("Clip", x, *g.pick(*bounds))


def power(g, x):
    return g("Pow", x, g.pick(2.0, 3.0, [2.0], -1.0, 1.0, 2, 4))


def selection(g, x):
    if g.chance(0.3):
        condition = g.constant(g.numbers.random(g.broadcastable(x)) < g.pick(0, 0.5, 1))
    else:
        condition = g("IsNaN", x) if g.chance(0.2) else g(g.pick("Less", "Greater"), x, operand(g, x))
    other = g.pick(g.partner(x), g.constant(0.0), operand(g, x))
    return g("Where", condition, *g.pick((x, other), (other, x)))


def afterwards(g, x):
    """What a layer can absorb."""
    for _ in range(g.pick(0, 1, 2, 3)):
        x = g.pick(arithmetic, arithmetic, batch_normalization, activation, clip, residual, swish)(g, x)
    return x


def convolution(g, x, weights=None):
    channels, spatial = x.extent(1), x.rank - 2
    if g.chance(0.3):
        x = pad(g, x)
        channels = x.extent(1)
    groups, size = g.pick(1, 1, channels), g.pick(1, 2, 3, 3)
    outputs = g.pick(*_CHANNELS) if groups == 1 else groups * g.pick(1, 1, 2)
    attrs = {"group": groups, "strides": [g.pick(1, 1, 2)] * spatial}
    if g.chance(0.25):
        attrs["auto_pad"] = g.pick("SAME_UPPER", "SAME_LOWER")
    else:
        attrs |= {
            "pads": [g.pick(0, size // 2) for _ in range(2 * spatial)],
            "dilations": [g.pick(1, 1, 2)] * spatial,
        }
    needs(spatial > 0)
    filter_ = (weights or g.weights)(outputs, channels // groups, *[size] * spatial)
    return g("Conv", x, filter_, *[g.weights(outputs)] * (not weights and g.chance(0.6)), **attrs)


def dense(g, x):
    depth, units = x.extent(-1), g.pick(*_CHANNELS)
    if x.rank != 2 or g.chance(0.5):
        return g("MatMul", x, g.weights(depth, units))
    factors = {"alpha": g.pick(1.0, 0.5), "beta": g.pick(1.0, 2.0)}
    return g(
        "Gemm", x, g.weights(units, depth), g.weights(*g.pick([units], [1, units], [])), transB=1, **factors
    )


def layer(g, x):
    return afterwards(g, g.pick(convolution, convolution, dense)(g, x))


def classifier(g, x):
    return afterwards(g, dense(g, g("Flatten", x, axis=g.pick(1, 1, 2))))


def transposed_convolution(g, x):
    needs(x.rank > 2)
    channels, spatial, stride = x.extent(1), x.rank - 2, g.pick(1, 2, 2, 3)
    groups, outputs, size = g.pick(1, 1, channels), g.pick(1, 3, 4), g.pick(1, 2, 3, 4)
    attrs = {
        "strides": [stride] * spatial,
        "pads": [g.pick(0, size // 2) for _ in range(2 * spatial)],
        "output_padding": [g.pick(0, stride - 1)] * spatial,
    }
    weights = g.weights(channels, outputs, *[size] * spatial), g.weights(outputs * groups)
    return afterwards(g, g("ConvTranspose", x, *weights, group=groups, **attrs))


def recurrent(g, x):
    needs(x.rank == 3 and all(array.size for array in x.arrays))  # An empty one can crash ONNX Runtime.
    (kind, gates), units = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.pick(3, 8)
    direction, count = g.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    weights = [g.weights(count, gates * units, n) for n in (x.extent(2), units)]
    lengths = None
    if g.chance(0.3):
        lengths = g.given([g.numbers.integers(1, len(a) + 1, a.shape[1], np.int32) for a in x.arrays])
    attrs = {"linear_before_reset": g.pick(0, 1)} if kind == "GRU" else {}
    attrs |= {"hidden_size": units, "direction": direction}
    return g.pick(*g(kind, x, *weights, g.weights(count, 2 * gates * units), lengths, outputs=2, **attrs))


def resize(g, x):
    needs(x.rank in (3, 4))
    mode, grid = g.pick("nearest", "linear", "cubic"), g.pick("half_pixel", "asymmetric", "align_corners")
    attrs = {"mode": mode, "coordinate_transformation_mode": grid, "nearest_mode": "floor"}
    if mode == "nearest":  # On the other grids, rounding decides which pixel is the nearest.
        attrs["coordinate_transformation_mode"] = "asymmetric"
    elif g.chance(0.5):
        sizes = g("Concat", g("Shape", x, end=2), [g.pick(2, 5, 8) for _ in x.shape[2:]], axis=0)
        return g("Resize", x, None, None, sizes, **attrs)
    return g("Resize", x, None, np.float32([1, 1, *[g.pick(2, 2, 3, 0.5)] * (x.rank - 2)]), **attrs)


def blocks(g, x):
    if g.chance(0.5):
        return g("SpaceToDepth", x, blocksize=2)
    return g("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))


def running_sum(g, x):
    return g("CumSum", x, g.axis(x), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))


def contraction(g, x):
    needs(x.rank > 1 and all(array.size for array in x.arrays))  # An empty one crashes ONNX Runtime.
    first = "abcde"[: x.rank]
    second = first[:-2] + g.pick(first[-2:], "z" + first[-1], first[-2] + "z")
    kept = g.rng.sample(sorted({*first, *second}), g.pick(x.rank - 1, x.rank))
    return g("Einsum", x, g.partner(x), equation=f"{first},{second}->{''.join(kept)}")


def batch_normalization(g, x):
    channels = x.extent(1)
    variance = g.constant(g.numbers.uniform(0.01, 4, channels))
    return g("BatchNormalization", x, *(g.weights(channels) for _ in range(3)), variance)


def pool(g, x):
    spatial, size = x.rank - 2, g.pick(2, 3)
    needs(spatial > 0 and all(min(array.shape[2:]) >= size for array in x.arrays))
    attrs = {
        "kernel_shape": [size] * spatial,
        "strides": [g.pick(1, 2)] * spatial,
        "pads": [g.pick(0, 1)] * 2 * spatial,
        "ceil_mode": g.pick(0, 0, 1),
    }
    if g.chance(0.5):
        return g("MaxPool", x, **attrs)
    return (
        g("GlobalAveragePool", x)
        if g.chance(0.3)
        else g("AveragePool", x, count_include_pad=g.pick(0, 1), **attrs)
    )


def swish(g, x):
    return either_way(g, "Mul", x, g("Sigmoid", x if g.chance(0.8) else g.partner(x)))


def gated(g, x):
    """GELU or hard swish, with its three factors in any order."""
    factor = 0.5
    match g.pick("erf", "tanh", "hard"):
        case "erf":
            inner = g("Div", x, nearly(g, 2**0.5)) if g.chance(0.5) else either_way(g, "Mul", x, 0.5**0.5)
            gate = either_way(g, "Add", g("Erf", inner), nearly(g, 1.0))
        case "tanh":
            cube = g("Pow", x, 3.0) if g.chance(0.5) else g("Mul", g("Mul", x, x), x)
            inner = either_way(g, "Add", x, either_way(g, "Mul", cube, nearly(g, 0.044715)))
            gate = g("Add", g("Tanh", g("Mul", inner, nearly(g, 0.7978845608))), 1.0)
        case _:
            gate, factor = g("Clip", g("Add", x, nearly(g, 3.0)), 0.0, nearly(g, 6.0)), 1 / 6
    factor = np.reshape(nearly(g, factor), g.pick([], [], [1], [1] * (x.rank + 1)))
    first, second, third = g.rng.sample([x if g.chance(0.9) else g.partner(x), gate, factor], 3)
    return g("Mul", g("Mul", first, second), third)


def softmax(g, x):
    axis = g.axis(x)
    if g.chance(0.4):
        return g(g.pick("Softmax", "LogSoftmax"), x, axis=axis)
    shifted = g("Sub", x, g.reduced("ReduceMax", x if g.chance(0.9) else g.partner(x), [axis]))
    odds = g("Exp", shifted)
    total = g.reduced("ReduceSum", odds, [axis if g.chance(0.85) else g.axis(x)], keep=g.chance(0.9))
    return g("Div", odds, total) if g.chance(0.6) else g("Sub", shifted, g("Log", total))


def normalization(g, x):
    count = g.pick(1, 1, 2)
    if g.chance(0.15):
        return afterwards(g, g("InstanceNormalization", x, g.weights(x.extent(1)), g.weights(x.extent(1))))
    if g.chance(0.25):
        scale = [x.extent(axis) for axis in range(-count, 0)]
        return afterwards(g, g("LayerNormalization", x, g.weights(*scale), g.weights(*scale), axis=-count))
    axes = list(range(-count, 0)) if g.chance(0.7) else g.axes(x)
    centred = g("Sub", x, g.reduced("ReduceMean", x, axes))
    squares = g("Pow", centred, 2.0) if g.chance(0.5) else g("Mul", centred, centred if g.chance(0.9) else x)
    variance = g.reduced("ReduceMean", squares, axes if g.chance(0.9) else g.axes(x))
    epsilon = g.pick(1e-5, 1e-5, 1e-12, [1e-3], 0.0, -0.5)
    needs(epsilon or not any((array < 1e-8).any() for array in variance.arrays))  # Rounding may give 0 / 0.
    deviation = g("Sqrt", either_way(g, "Add", variance, epsilon))
    x = g("Div", centred, deviation) if g.chance(0.6) else g("Mul", centred, g("Reciprocal", deviation))
    return afterwards(g, x)


def attention(g, x):
    needs(x.rank > 2)
    key, value = g.partner(x), g.partner(x)
    scores = g("MatMul", x, g("Transpose", key, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    scores = g(g.pick("Mul", "Div"), scores, g.pick(0.35, 8.0, -2.0)) if g.chance(0.7) else scores
    for _ in range(g.pick(0, 1, 1, 2)):
        hidden = g.numbers.random(g.broadcastable(scores)) < 0.3
        low = g.pick(-math.inf, float(np.finfo(g.dtype).min), -1e4)
        if g.chance(0.5):
            scores = g("Where", hidden, low, scores)
        else:
            scores = g("Add", scores, np.where(hidden, low, 0), role="mask")
    return g("MatMul", g("Softmax", scores, axis=g.pick(-1, -1, -1, -2), role="odds"), value, role="blend")


def reduction(g, x):
    kind = g.pick("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ArgMax")
    if kind != "ArgMax":
        return g.reduced(kind, x, g.axes(x), keep=g.chance(0.6))
    return g("Cast", g(kind, x, axis=g.axis(x), keepdims=g.pick(0, 1)), to=g.code)


def transpose(g, x):
    needs(x.rank > 1)
    return g("Transpose", x, perm=g.pick(g.rng.sample(range(x.rank), x.rank), [0, *range(2, x.rank), 1]))


def reshape(g, x):
    """Merges two axes or splits one. The shape is stated, or worked out as exporters do."""
    axis = g.axis(x) % x.rank
    middle, after = g.pick(([-1], axis + 2), ([2, -1], axis + 1), ([-1, 2], axis + 1), ([1, -1], axis + 1))
    if g.chance(0.5):
        return g("Reshape", x, [0] * axis + middle + [x.extent(at) for at in range(after, x.rank)])
    shape = g("Shape", x)
    extents = [g("Unsqueeze", g("Gather", shape, at), [0]) for at in range(x.rank)]
    if after == axis + 2 <= x.rank and g.chance(0.5):
        middle = g("Mul", extents[axis], extents[axis + 1])
    return g("Reshape", x, g("Concat", *extents[:axis], middle, *extents[after:], axis=0))


def unit_axis(g, x):
    return g("Unsqueeze", x, [g.axis(x)]) if g.chance(0.5) else g("Squeeze", x, [g.axis(x)])


def cut(g, x):
    match g.pick("slice", "slice", "gather", "split"):
        case "slice":
            start, end, step = g.pick(
                (1, 2**63 - 1, 1), (0, -1, 1), (0, 3, 2), (-1, -99, -1), (-2, 99, 1), (-99, -99, -1)
            )
            return g("Slice", x, [start], [end], [g.axis(x)], [step])
        case "gather":
            return g("Gather", x, g.pick(0, -1, [0, -1, 0], [[0], [-1]]), axis=g.axis(x))
    axis = g.axis(x)
    return g.pick(*g("Split", x, [1, x.extent(axis) - 1], axis=axis, outputs=2))


def extend(g, x):
    match g.pick("concat", "concat", "tile", "expand"):
        case "concat":
            return g("Concat", x, g.partner(x), axis=g.axis(x))
        case "tile":
            return g("Tile", x, np.array([g.pick(1, 1, 2) for _ in x.shape], np.int64))
    return g("Expand", x, g("Shape", g.partner(x)) if g.chance(0.5) else [2, *[1] * x.rank])


def pad(g, x):
    first = g.pick(0, 2, 2, 2)
    margins = np.array(
        [g.pick(0, 1, 1, 2) * (axis >= first) for axis in range(x.rank) for _ in "ab"], np.int64
    )
    mode, value = g.pick(
        ("constant", 0.0), ("constant", 0.0), ("constant", 1.5), ("edge", 0.0), ("reflect", 0.0)
    )
    return g("Pad", x, margins.reshape(-1, 2).T.ravel(), value, mode=mode)


def in_eight_bits(g, x):
    """An operator between two roundings. Powers of two as scales make for ties."""
    dtype = g.pick(np.int8, np.uint8)

    def rounded(value):
        scale = np.float32(g.pick(0.5, 0.125, 2, 0.047, 0.11))
        zero = dtype(np.iinfo(dtype).min + g.pick(0, 128, 101))
        return g("DequantizeLinear", g("QuantizeLinear", value, scale, zero), scale, zero)

    def weights(*shape):
        scales = np.float32(g.numbers.uniform(0.002, 0.01, g.pick((), shape[:1])))
        stored = g.numbers.integers(-127, 128, shape, np.int8)
        return g("DequantizeLinear", stored, scales, np.zeros_like(scales, np.int8), axis=0)

    def product(g, value):
        return g("MatMul", value, weights(value.extent(-1), g.pick(*_CHANNELS)))

    needs(g.dtype == np.float32)
    x = rounded(x)
    for _ in range(g.pick(0, 1, 1, 2)):
        operators = residual, pool, activation, transpose, reshape, cut, extend, reduction, product
        x = convolution(g, x, weights) if g.chance(0.3) else g.pick(*operators)(g, x)
        x = rounded(g("Relu", x) if g.chance(0.3) else x)
    return x


def through_another_type(g, x):
    if g.chance(0.5):
        return g("Cast", g("Cast", x, to=g.pick(TensorProto.FLOAT16, TensorProto.FLOAT)), to=g.code)
    needs(all((abs(array) < 1000).all() for array in x.arrays))
    whole = g("Cast", x, to=TensorProto.INT64)
    return g("Cast", g(g.pick("Add", "Mul", "Div", "Mod", "Pow"), whole, g.pick(2, 3, 5)), to=g.code)


MOTIFS = {
    layer: 8,
    **dict.fromkeys((transpose, reshape, arithmetic, gated, normalization, in_eight_bits), 3),
    **dict.fromkeys((residual, activation, softmax, attention, reduction, cut, pool, classifier), 2),
    **dict.fromkeys((folded, clip, power, selection, unit_axis, extend, pad, through_another_type), 1),
    **dict.fromkeys((transposed_convolution, recurrent, resize, blocks, running_sum, contraction), 1),
    **onnx_shapes.MOTIFS,
}
