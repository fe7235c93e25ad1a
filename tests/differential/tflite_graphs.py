"""Random .tflite graphs in float32 and in 8 bits, with LiteRT's reference kernels as the peer.

The values stay finite, since LiteRT's own kernels differ among themselves on infinities and NaN.
"""

import numpy as np

from tests.differential.trace import RejectedError, Step, Trace, Value, needs
from tests.tflite_files import constant, invoke, litert, operator, subgraph, tensor, write

_CHANNELS = 1, 3, 4, 8, 20
_MOVING = """CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MAXIMUM MIRROR_PAD PAD
    REDUCE_MAX RESHAPE RESIZE_NEAREST_NEIGHBOR SPACE_TO_DEPTH STRIDED_SLICE TILE TRANSPOSE"""
_KEEPING_SCALE = {*_MOVING.split(), "AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
_FIXED_SCALES = {"LOGISTIC": (1 / 256, 0), "SOFTMAX": (1 / 256, 0), "TANH": (1 / 128, 128)}
"""With the zero point counted from the lowest integer."""
_CURVES = {"ELU", "GELU", "HARD_SWISH", "LOG_SOFTMAX", "LOGISTIC", "TANH"}
_ONLY_FLOAT = {"DIV", "ELU", "EXP", "LOG", "LOG_SOFTMAX", "RSQRT", "SQRT", "SQUARE", "SQUARED_DIFFERENCE"}


class TfliteTrace(Trace):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = np.dtype(self.pick("float32", "float32", "int8", "int8", "uint8"))

    def stored(self, arrays, like=None, **more):
        """Real numbers in the graph's type, with the quantisation of `like` or with one that fits them."""
        if self.dtype.kind == "f":
            return Value([np.array(array, np.float32) for array in arrays], **more)
        scale, zero_point = (like.scale, like.zero_point) if like else self.fitting(arrays)
        limits = np.iinfo(self.dtype)
        steps = (np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max) for array in arrays)
        return Value(
            [np.array(each, self.dtype) for each in steps], scale=scale, zero_point=zero_point, **more
        )

    def fitting(self, arrays):
        low, high = min(0, *map(np.min, arrays)), max(0.1, *map(np.max, arrays))
        scale = float(np.float32((high - low) / 255 * self.pick(1, 1, 0.7, 1.5)))
        return scale, np.iinfo(self.dtype).min + min(255, round(-low / scale))

    def constant(self, numbers, like=None):
        return self.stored([np.asarray(numbers)] * self.runs, like, is_constant=True)

    def weights(self, x, shape, axis):
        """A layer's filter and bias, for channels along this axis."""
        real, bias = self.numbers.uniform(-1, 1, shape), self.numbers.uniform(-1, 1, shape[axis])
        if x.scale is None:
            return self.constant(real), self.constant(bias)
        filter_ = self.constant(real)
        if self.dtype == np.int8:
            scales = self.numbers.uniform(0.004, 0.008, self.pick(1, shape[axis])).astype(np.float32)
            filter_ = Value([np.int8(real * 127)] * self.runs, True, scales, axis=axis)
        scale = np.float32(x.scale) * np.float32(filter_.scale)
        return filter_, Value([np.int32(bias / scale)] * self.runs, True, scale)

    def __call__(self, kind, *inputs, options=None, **fields):
        """Lists are constants of int32."""
        inputs = [
            each if isinstance(each, Value) else Value([np.int32(each)] * self.runs, True) for each in inputs
        ]
        attrs = {"options": options and f"{options}Options", **fields}
        data = inputs[2 if kind == "TRANSPOSE_CONV" else 0]
        real = None if data.scale is None else list(map(_dequantized, inputs))
        like = Value([np.zeros((), self.dtype if real else np.float32)])
        if real and kind in _ONLY_FLOAT:
            raise RejectedError
        if real and kind in _KEEPING_SCALE:
            like.scale, like.zero_point = data.scale, data.zero_point
        elif real and kind in _FIXED_SCALES:
            like.scale, like.zero_point = _FIXED_SCALES[kind]
            like.zero_point += np.iinfo(self.dtype).min
        elif real and kind == "QUANTIZE":
            like.scale, like.zero_point = self.fitting(real[0].arrays)
        elif real:
            compute = _computer(kind, real, Value([np.float32(0)]), attrs)
            like.scale, like.zero_point = self.fitting(compute([each.arrays[0] for each in real]))
        if real and kind == "MUL":
            # By the quantisation specification the product saturates, but LiteRT rescales it in 32 bits.
            needs(inputs[0].scale * inputs[1].scale / like.scale * 255**2 < 2**30)
        if real and kind in ("ADD", "SUB"):
            # LiteRT overflows or aborts the process if the result's step is this much the finer.
            needs(max(each.scale for each in inputs) / like.scale < 2**19)
        compute, rounds = (
            _computer(kind, inputs, like, attrs),
            kind not in _MOVING.split() or bool(real and fields.get("fusedActivationFunction")),
        )
        (result,) = self.take(Step(kind, inputs, attrs, compute, rounds, 2e-7 * (kind in _CURVES)))
        result.scale, result.zero_point = like.scale, like.zero_point
        if not all((abs(array) < 1e15).all() for array in result.arrays if not real):
            raise RejectedError
        return result

    def activation(self):
        return {"fusedActivationFunction": self.pick(0, 0, 0, 1, 2, 3)}

    def file(self):
        tensors = {}

        def declared(values):
            return [tensors.setdefault(value, _tensor(value, value.arrays[0])) for value in values]

        operators = [
            operator(step.kind, declared(step.inputs), declared(step.outputs), **step.attrs)
            for step in self.steps
        ]
        return write(subgraph(declared(self.inputs), declared(self.outputs), operators))


def _tensor(value, array):
    coding = value.scale, value.zero_point
    if value.is_constant:
        return constant(array, None, *coding, axis=value.axis)
    signature = [-1 if n is None else n for n in value.shape]
    return tensor(array.shape, array.dtype, *coding, shapeSignature=signature)


def _dequantized(value):
    if value.scale is None:
        return value
    scale = np.reshape(value.scale, [-1 if axis == value.axis else 1 for axis in range(value.rank)])
    return Value(
        [np.float32((array - np.float64(value.zero_point)) * scale) for array in value.arrays],
        value.is_constant,
    )


def _computer(kind, inputs, like, attrs):
    def compute(arrays):
        operands = [_tensor(value, np.asarray(array)) for value, array in zip(inputs, arrays, strict=True)]
        fed = {each: array for each, array in zip(operands, arrays, strict=True) if each.value is None}
        result = tensor([], like.dtype, like.scale, like.zero_point)
        file = write(subgraph(fed, [result], [operator(kind, operands, [result], **attrs)]))
        try:
            return invoke(litert(file), list(fed.values()))
        except (RuntimeError, ValueError) as failure:
            raise RejectedError(str(failure)) from failure

    return compute


def generate(seed):
    g = TfliteTrace(seed)
    shape = [g.pick(1, 2, 3, 4, 6, 8) for _ in range(g.pick(1, 2, 3, 3, 3))]
    offset, scale = g.pick((0, 1), (0, 1), (0, 3), (0, 100), (300, 2))
    batches = g.pick((1, 1, 1), (2, 2, 2), (1, 3, 2), (2, 5, 1))
    heights = g.rng.sample([1, 3, 4, 6, 9, 17], g.runs) if g.chance(0.3) else shape[:1] * g.runs
    shapes = [(*pair, *shape[1:]) for pair in zip(batches, heights, strict=True)]
    g.inputs.append(g.stored([g.numbers.normal(offset, scale, each) for each in shapes]))
    g.grow(g.inputs[0], MOTIFS)
    return g


def nearly(g, number):
    return g.constant(number * g.pick(1.01, -1, 2) if g.chance(0.08) else number)


def binary(g, kind, first, second, **activation):
    needs(max(first.rank, second.rank) <= 4)
    for pair in zip(first.arrays, second.arrays, strict=True):
        needs(
            all(1 in both or both[0] == both[1] for both in zip(*(x.shape[::-1] for x in pair), strict=False))
        )
    return g(kind, first, second, options=kind.title(), **activation)


def arithmetic(g, x):
    kind = g.pick("ADD", "ADD", "SUB", "MUL", "MUL", "DIV")
    numbers = g.numbers.uniform(0.5, 2, g.broadcastable(x)) * g.pick(1, -1)
    other = g.partner(x) if kind != "DIV" and g.chance(0.4) else g.constant(numbers)
    return binary(g, kind, *((other, x) if kind != "DIV" and g.chance(0.3) else (x, other)), **g.activation())


def activation(g, x):
    kinds = "RELU RELU RELU6 RELU_N1_TO_1 LOGISTIC TANH HARD_SWISH ELU LEAKY_RELU MAXIMUM PRELU QUANTIZE"
    kind = g.pick(*kinds.split())
    needs(x.rank <= 4)
    if kind in ("MAXIMUM", "PRELU"):
        numbers = g.numbers.uniform(-1, 1, x.extent(-1))
        return g(kind, x, g.constant(numbers, x if kind == "MAXIMUM" else None))
    needs(kind != "QUANTIZE" or x.scale)
    return g(kind, x, options="LeakyRelu", alpha=0.2) if kind == "LEAKY_RELU" else g(kind, x)


def swish(g, x):
    return binary(g, "MUL", x, g("LOGISTIC", x), **g.activation())


def window(g, x, size):
    needs(x.rank == 4)
    padding = g.pick(0, 1) if all(min(array.shape[1:3]) >= size for array in x.arrays) else 0
    return {"padding": padding, "strideH": g.pick(1, 1, 2), "strideW": g.pick(1, 1, 2)}


def convolution(g, x):
    x = pad(g, x) if g.chance(0.3) else x
    size, dilation, channels = g.pick(1, 2, 3, 3), g.pick(1, 1, 1, 2), x.extent(-1)
    fields = (
        window(g, x, size * dilation)
        | g.activation()
        | {"dilationHFactor": dilation, "dilationWFactor": dilation}
    )
    if g.chance(0.6):
        weights = g.weights(x, (g.pick(*_CHANNELS), size, size, channels), 0)
        return g("CONV_2D", x, *weights, options="Conv2D", **fields)
    times = g.pick(1, 1, 2)
    weights = g.weights(x, (1, size, size, channels * times), 3)
    return g("DEPTHWISE_CONV_2D", x, *weights, options="DepthwiseConv2D", depthMultiplier=times, **fields)


def transposed_convolution(g, x):
    needs(x.rank == 4)
    size, stride, padding, outputs = g.pick(2, 3, 4), g.pick(1, 2, 2), g.pick(0, 1), g.pick(*_CHANNELS)
    sides = [x.extent(axis) * stride + padding * (size - stride) for axis in (1, 2)]
    filter_, bias = g.weights(x, (outputs, size, size, x.extent(3)), 0)
    fields = {"options": "TransposeConv", "padding": padding, "strideH": stride, "strideW": stride}
    return g("TRANSPOSE_CONV", [x.extent(0), *sides, outputs], filter_, x, bias, **fields)


def blocks(g, x):
    needs(x.rank == 4)
    kind = g.pick("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
    return g(kind, x, options=kind.title().replace("_", ""), blockSize=2)


def dense(g, x):
    weights = g.weights(x, (g.pick(*_CHANNELS), x.extent(-1)), 0)
    return g(
        "FULLY_CONNECTED", x, *weights, options="FullyConnected", keepNumDims=g.chance(0.7), **g.activation()
    )


def layer(g, x):
    x = g.pick(*[convolution] * 4, dense, dense, transposed_convolution)(g, x)
    for _ in range(g.pick(0, 1, 2)):
        x = g.pick(arithmetic, activation, swish)(g, x)
    return x


def pool(g, x):
    size = g.pick(2, 3)
    fields = window(g, x, size) | g.activation() | {"filterHeight": size, "filterWidth": size}
    return g(g.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, options="Pool2D", **fields)


def resize(g, x):
    needs(x.rank == 4)
    kind, corners, centres = g.pick("BILINEAR", "NEAREST_NEIGHBOR"), *g.pick((0, 0), (1, 0), (0, 1))
    size, options = [g.pick(2, 4, 5), g.pick(3, 8)], f"Resize{kind.title().replace('_', '')}"
    return g(f"RESIZE_{kind}", x, size, options=options, alignCorners=corners, halfPixelCenters=centres)


def reduced(g, kind, x, axes, keep=True):
    return g(kind, x, axes, options="Reducer", keepDims=keep)


def reduction(g, x):
    return reduced(g, g.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX"), x, g.axes(x), g.chance(0.6))


def gated(g, x):
    if g.chance(0.5):
        gate, factor = g("RELU6", binary(g, "ADD", x, nearly(g, 3.0))), 1 / 6
    else:
        cubic = binary(g, "MUL", binary(g, "MUL", g("SQUARE", x), x), nearly(g, 0.044715))
        inner = binary(g, "MUL", binary(g, "ADD", x, cubic), nearly(g, 0.7978845608))
        gate, factor = binary(g, "ADD", g("TANH", inner), nearly(g, 1.0)), 0.5
    first, second, third = g.rng.sample([x, gate, nearly(g, factor)], 3)
    return binary(g, "MUL", binary(g, "MUL", first, second), third, **g.activation())


def softmax(g, x):
    axis = g.axis(x)
    if x.scale or g.chance(0.3):
        return g("SOFTMAX", x, options="Softmax", beta=g.pick(1.0, 1.0, 0.5))
    odds = g("EXP", binary(g, "SUB", x, reduced(g, "REDUCE_MAX", x, [axis])))
    return binary(g, "DIV", odds, reduced(g, "SUM", odds, [axis if g.chance(0.8) else g.axis(x)]))


def normalization(g, x):
    axes = [-1] if x.rank and g.chance(0.7) else g.axes(x)
    centred = binary(g, "SUB", x, reduced(g, "MEAN", x, axes))
    variance = reduced(g, "MEAN", g("SQUARE", centred), axes if g.chance(0.9) else g.axes(x))
    x = binary(g, "MUL", centred, g("RSQRT", binary(g, "ADD", variance, g.constant(1e-3))))
    return arithmetic(g, arithmetic(g, x)) if g.chance(0.6) else x


def attention(g, x):
    needs(x.rank in (3, 4) and x.dtype != np.uint8)
    scores = g("BATCH_MATMUL", x, g.partner(x), options="BatchMatMul", adjY=True)
    scores = arithmetic(g, scores) if g.chance(0.7) else scores
    odds = g("SOFTMAX", scores, options="Softmax", beta=g.pick(1.0, 0.5))
    return g("BATCH_MATMUL", odds, g.partner(x), options="BatchMatMul")


def pad(g, x):
    needs(x.rank)
    axes = (1, 2) if g.chance(0.7) else g.axes(x)
    margins = [[g.pick(0, 1, 1) * (axis in axes) for _ in "ab"] for axis in range(x.rank)]
    return g("PAD", x, margins) if g.chance(0.8) else g("MIRROR_PAD", x, margins, options="MirrorPad", mode=1)


def movement(g, x):
    axis = g.axis(x) % x.rank
    match g.pick("transpose", "reshape", "reshape", "slice", "gather", "concatenate", "tile", "expand"):
        case "transpose":
            return g("TRANSPOSE", x, g.rng.sample(range(x.rank), x.rank))
        case "reshape":
            return g("RESHAPE", x, [*map(x.extent, range(axis)), -1, *map(x.extent, range(axis + 2, x.rank))])
        case "slice":
            steps, whole = [g.pick(1, 1, 2, -1) for _ in x.shape], 2**x.rank - 1
            masks = {"beginMask": whole - (g.pick(0, 1) << axis), "endMask": whole}
            return g(
                "STRIDED_SLICE",
                x,
                [g.pick(1, -1)] * x.rank,
                [0] * x.rank,
                steps,
                options="StridedSlice",
                **masks,
            )
        case "gather":
            return g("GATHER", x, g.pick(0, [x.extent(axis) - 1, 0]), options="Gather", axis=axis)
        case "concatenate":
            return g("CONCATENATION", x, x if x.scale else g.partner(x), options="Concatenation", axis=axis)
        case "tile":
            return g("TILE", x, [g.pick(1, 1, 2) for _ in x.shape])
    return g("EXPAND_DIMS", x, axis)


MOTIFS = {
    layer: 8,
    movement: 5,
    **dict.fromkeys((arithmetic, activation, pool, reduction, gated, normalization), 2),
    **dict.fromkeys((softmax, attention, resize, pad, blocks), 1),
}
