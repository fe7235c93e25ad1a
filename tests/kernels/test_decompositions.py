import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.kernels.cpu.lowering import prepared
from nnsched.ops.inference import fold_constants
from tests.kernels.guarded import check, run_guarded
from tests.kernels.test_rules import CODINGS, check_one


def kinds_run(model):
    return [operation.kind for operation in prepared(fold_constants(model.graph)).operations]


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize("nchw", [False, True])
def test_blocks_and_batches(dtype, nchw):
    image = {"dtype": dtype, "block_shape": [2, 3], "nchw": nchw}
    check_one("space_to_batch_nd", (2, 5, 5, 5), paddings=[[1, 0], [1, 3]], **image)
    check_one("batch_to_space_nd", (12, 3, 4, 5), crops=[[1, 0], [1, 3]], **image)
    check_one("batch_to_space_nd", (6, 3, 4, 5), **image)


def test_blocks_of_a_signal():
    check_one("space_to_batch_nd", (2, 7, 5), block_shape=[4], paddings=[[3, 2]])
    check_one("batch_to_space_nd", (8, 3, 5), block_shape=[4], crops=[[1, 2]])
    check_one("batch_to_space_nd", (8, 3, 5), block_shape=[4])


@pytest.mark.parametrize(
    ("attrs", "crops", "folds"),
    [
        ({}, [[0, 1], [0, 2]], True),
        ({"padding": "same", "dilation": (2, 1)}, [[3, 1], [2, 0]], True),
        ({}, [[3, 0], [0, 0]], False),
        ({"stride": 2}, [[0, 0], [0, 0]], False),
    ],
)
def test_a_convolution_of_blocks_is_a_dilated_one(attrs, crops, folds):
    b, weights = ModelBuilder(), np.random.default_rng(0).standard_normal((4, 3, 3, 5), np.float32)
    blocks = b.space_to_batch_nd(b.input("x", (2, 9, 10, 5)), block_shape=[2, 3], paddings=[[2, 3], [3, 5]])
    model = b.build(b.batch_to_space_nd(b.conv_2d(blocks, weights, **attrs), block_shape=[2, 3], crops=crops))
    check(model)
    assert (kinds_run(model) == ["CONV_2D"]) == folds


@pytest.mark.parametrize(
    "attrs",
    [
        {"padding": "same", "stride": (2, 1), "activation": "relu"},
        {"dilation": 2, "pad_top": 3, "pad_right": 1},
        {"stride": 400, "pad_top": 300},
    ],
)
def test_convolutions_with_late_weights(attrs):
    check_one("conv_2d", (2, 7, 6, 5), (4, 3, 2, 5), (4,), **attrs)
    check_one("depthwise_conv_2d", (2, 7, 6, 5), (1, 3, 2, 10), depth_multiplier=2, **attrs)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_add_n(dtype, count):
    check_one("add_n", *[(3, 7)] * count, dtype=dtype)


@pytest.mark.parametrize("operation", ["reduce_all", "reduce_any"])
def test_logical_reductions(operation):
    check_one(operation, (40, 2), dtype="bool", axes=[1])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    b = ModelBuilder()
    model = b.build(b.one_hot(b.input("at", (2, 3), "int32"), [2.0], -1.0, depth=4, axis=axis))
    check(model, [np.int32([[0, 3, -1], [4, 2, 1]])])


def test_fills():
    check_one("fill", (1,), shape=[3, 5])
    check_one("zeros_like", (100, 100), dtype="int8")


def test_resizing_labels():
    check_one("resize_nearest_neighbor", (2, 5, 9, 1), dtype="int32", height=12, width=4)


@pytest.mark.parametrize(
    "coding",
    [{"scale": 0.1, "zero_point": 4}, {"scale": [0.1, 0.2, 0.3]}, {"scale": [0.1, 0.2, 0.3], "axis": 1}],
)
def test_a_quantised_embedding(coding):
    b = ModelBuilder()
    table = b.constant(np.arange(9.0).reshape(3, 3), "int8", **coding)
    rows = b.embedding_lookup(b.input("at", (4,), "int32"), table, dtype="float32")
    check(b.build(rows), [np.int32([2, 0, 1, 2])])


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_a_transposed_convolution_with_gaps(padding):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    weights, bias = rng.standard_normal((4, 1, 2, 5), np.float32), rng.standard_normal(4, np.float32)
    check(b.build(b.transpose_conv_2d(b.input("x", (2, 3, 4, 5)), weights, bias, stride=3, padding=padding)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("axis", "shape"), [(0, (7, 4, 5)), (1, (2, 9, 3)), (-1, (3, 4, 2))])
def test_gathering_elements_is_native_and_checks_its_indices(axis, shape, dtype):
    b, rng, extent = ModelBuilder(), np.random.default_rng(0), (3, 4, 5)[axis]
    model = b.build(b.gather_elements(b.input("x", (3, 4, 5)), b.input("at", shape, dtype), axis=axis))
    data, indices = rng.random((3, 4, 5), np.float32), rng.integers(-extent, extent, shape, dtype)
    table = check(model, [data, indices], threads=2)
    for beyond in (extent, -extent - 1):
        indices[-1, -1, -1] = beyond
        with pytest.raises(BadDataError, match=f"out of range for an extent of {extent}"):
            run_guarded(table, [data, indices])
