"""Quantised results are within one unit of LiteRT's reference kernels."""

import numpy as np
import pytest

from nnsched.ops.windows import Padding
from tests.ops.operands import quantized, quantized_type, run
from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write

U8, I8, I16 = np.uint8, np.int8, np.int16


def spanning(dtype, low, high):
    """The type that covers this range of real values."""
    if dtype is I16:
        return quantized_type(I16, max(-low, high) / 32768)
    scale = (high - low) / 256
    return quantized_type(dtype, scale, int(np.iinfo(dtype).min) - round(low / scale))


def sample(type_, shape=(2, 5, 6, 8), *, seed=0, lowest=None):
    limits = np.iinfo(type_.dtype)
    values = np.random.default_rng(seed).integers(lowest or limits.min, limits.max + 1, shape)
    return quantized(values, type_.dtype, type_.scale, type_.zero_point)


def check(actual, name, inputs, to, options=None, *, constants=(), before=(), reference=True, **fields):
    """The file's operator reads `before`, `inputs` and `constants`, in that order."""
    given = [tensor(x.array.shape, x.array.dtype, x.type.scale, x.type.zero_point) for x in inputs]
    output = tensor(actual.shape, to.dtype, to.scale, to.zero_point)
    only = operator(name, [*before, *given, *constants], [output], options, **fields)
    file = write(subgraph(given, [output], [only]))
    (expected,) = run_litert(file, [x.array for x in inputs], reference=reference)
    assert len(np.unique(expected)) > 4
    np.testing.assert_allclose(actual.astype(int), expected.astype(int), rtol=0, atol=1)


@pytest.mark.parametrize(
    ("name", "dtype", "span"),
    [
        (name, dtype, span)
        for name, dtypes, span in [
            ("RELU", (U8, I8, I16), (0, 4)),
            ("RELU6", (U8, I8), (0, 6)),
            ("RELU_0_TO_1", (U8, I8), (0, 1)),
            ("LOGISTIC", (U8, I8, I16), (0, 1)),
            ("TANH", (U8, I8), (-1, 1)),
            ("HARD_SWISH", (U8, I8), (-1, 5)),
            ("ELU", (I8,), (-1, 5)),
            ("GELU", (U8, I8), (-1, 5)),
            ("EXP", (I8,), (0, 50)),
            ("ABS", (I8, I16), (0, 4)),
            ("QUANTIZE", (U8, I8, I16), (-2, 7)),
            ("LOG_SOFTMAX", (U8, I8), (-255 / 16, 1 / 16)),
        ]
        for dtype in dtypes
    ],
)
def test_unary(name, dtype, span):
    data, to = sample(spanning(dtype, -3, 5)), spanning(dtype, *span)
    check(run(name, data, to=to), name, [data], to)


@pytest.mark.parametrize("name", ["RSQRT", "LOG", "SQRT"])
def test_functions_of_positive_numbers(name):
    data, to = sample(spanning(I8, 0, 5), lowest=-127), spanning(I8, -4, 4)
    check(run(name, data, to=to), name, [data], to)


@pytest.mark.parametrize(
    ("name", "options", "attrs", "span"),
    [
        ("SOFTMAX", "SoftmaxOptions", {"beta": 0.7}, (0, 1)),
        ("LEAKY_RELU", "LeakyReluOptions", {"alpha": 0.3}, (-1, 5)),
        ("L2_NORMALIZATION", "L2NormOptions", {}, (-1, 1)),
    ],
)
@pytest.mark.parametrize("dtype", [U8, I8])
def test_unary_with_options(name, options, attrs, span, dtype):
    data, to = sample(spanning(dtype, -3, 5)), spanning(dtype, *span)
    check(run(name, data, to=to, **attrs), name, [data], to, options, **attrs)


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        *(
            (name, f"{name.title()}Options", dtype)
            for name in ("ADD", "SUB", "MUL")
            for dtype in (U8, I8, I16)
        ),
        ("SQUARED_DIFFERENCE", None, I8),
    ],
)
def test_binary(name, options, dtype):
    inputs = sample(spanning(dtype, -3, 5)), sample(spanning(dtype, -2, 1), (1, 6, 8), seed=1)
    to = spanning(dtype, -6, 9)
    check(run(name, *inputs, to=to), name, inputs, to, options)


@pytest.mark.parametrize(("dtype", "slopes"), [(U8, U8), (I8, I8), (I16, I8)])
def test_prelu(dtype, slopes):
    inputs = sample(spanning(dtype, -3, 5)), sample(spanning(slopes, -2, 1), (8,), seed=1)
    to = spanning(dtype, -6, 9)
    check(run("PRELU", *inputs, to=to), "PRELU", inputs, to)


@pytest.mark.parametrize(("ours", "theirs"), [("MEAN", "MEAN"), ("REDUCE_SUM", "SUM")])
@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_requantising_reductions(ours, theirs, dtype):
    data = sample(spanning(dtype, -4, 4))
    to = spanning(dtype, -1, 1.5) if ours == "MEAN" else spanning(dtype, -30, 40)
    actual = run(ours, data, to=to, axes=(1, 2))
    check(actual, theirs, [data], to, "ReducerOptions", constants=[constant([1, 2])])


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("dtype", [U8, I8, I16])
def test_pooling(name, dtype):
    data = sample(spanning(dtype, -3, 5))
    actual = run(name, data, padding=Padding.SAME, stride_w=2, filter_w=3, filter_h=2, activation=1)
    fields = {"strideW": 2, "strideH": 1, "filterWidth": 3, "filterHeight": 2, "fusedActivationFunction": 1}
    check(actual, name, [data], data.type, "Pool2DOptions", **fields)


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
@pytest.mark.parametrize(("corners", "centers"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("dtype", [U8, I8])
@pytest.mark.parametrize("size", [(10, 12), (13, 4)])
def test_resizing(name, corners, centers, dtype, size):
    data = sample(spanning(dtype, -3, 5))
    actual = run(name, data, height=size[0], width=size[1], align_corners=corners, half_pixel_centers=centers)
    options = f"{name.title().replace('_', '')}Options"
    fields = {"alignCorners": corners, "halfPixelCenters": centers}
    check(actual, name, [data], data.type, options, constants=[constant(size)], **fields)


def test_a_large_bilinear_enlargement_follows_the_default_kernel():
    data = sample(spanning(I8, -3, 5))
    actual = run("RESIZE_BILINEAR", data, height=224, width=300)
    operands = {"constants": [constant([224, 300])], "reference": False}
    check(actual, "RESIZE_BILINEAR", [data], data.type, "ResizeBilinearOptions", **operands)


@pytest.mark.parametrize("dtype", [I8, I16])
def test_batch_matmul(dtype):
    inputs = sample(spanning(dtype, -3, 5)), sample(spanning(dtype, -1, 1), (5, 8, 3), seed=1)
    to = spanning(dtype, -9, 12)
    check(run("BATCH_MATMUL", *inputs, to=to), "BATCH_MATMUL", inputs, to, "BatchMatMulOptions")


def layer(dtype, filter_shape):
    """Data, per-channel weights, a bias and an output type; then the weights and bias for a file."""
    data, scales = sample(spanning(dtype, -3, 5)), np.linspace(0.002, 0.004, filter_shape[0])
    weights = sample(quantized_type(I8, 1), filter_shape, seed=1, lowest=-127).array
    bias = np.arange(filter_shape[0], dtype=np.int64 if dtype is I16 else np.int32) * 999
    stored = constant(weights, scale=scales), constant(bias, scale=scales * data.type.scale)
    return data, quantized(weights, I8, scales), bias, spanning(dtype, -9, 12), stored


@pytest.mark.parametrize("dtype", [I8, I16])
def test_per_channel_dense(dtype):
    data, weights, bias, to, stored = layer(dtype, (3, 8))
    actual = run("FULLY_CONNECTED", data, weights, bias, to=to)
    check(actual, "FULLY_CONNECTED", [data], to, "FullyConnectedOptions", constants=stored)


@pytest.mark.parametrize("dtype", [I8, I16])
def test_per_channel_convolution(dtype):
    data, weights, bias, to, stored = layer(dtype, (3, 2, 3, 8))
    actual = run("CONV_2D", data, weights, bias, to=to, padding=Padding.SAME, stride_w=2)
    check(actual, "CONV_2D", [data], to, "Conv2DOptions", constants=stored, strideW=2, strideH=1)


@pytest.mark.parametrize("dtype", [I8, I16])
@pytest.mark.parametrize(
    ("padding", "shape"), [(Padding.SAME, (2, 9, 12, 3)), (Padding.VALID, (2, 11, 13, 3))]
)
def test_per_channel_transposed_convolution(dtype, padding, shape):
    data, weights, bias, to, stored = layer(dtype, (3, 2, 3, 8))
    attrs = {"padding": padding, "output_shape": shape, "stride_w": 2, "stride_h": 2}
    actual = run("TRANSPOSE_CONV_2D", data, weights, bias, to=to, **attrs)
    operands = {"before": [constant(shape), stored[0]], "constants": stored[1:]}
    fields = {"padding": padding - 1, "strideW": 2, "strideH": 2}
    check(actual, "TRANSPOSE_CONV", [data], to, "TransposeConvOptions", **operands, **fields)
