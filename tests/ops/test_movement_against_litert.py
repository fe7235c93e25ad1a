"""The rules beyond NNAPI that are easiest to misread, on random arguments."""

import numpy as np
import pytest

from tests.ops.operands import plain_type, run, run_all
from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write

DATA = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)


def in_litert(name, data, arguments, options=None, *, dtypes=(np.float32,), **fields):
    source, outputs = tensor(data.shape, data.dtype), [tensor([1], dtype) for dtype in dtypes]
    operation = operator(name, [source, *map(constant, arguments)], outputs, options, **fields)
    return run_litert(write(subgraph([source], outputs, [operation])), [data])


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_strided_slice():
    rng = np.random.default_rng(0)
    for _ in range(200):
        begin, end = (tuple(rng.integers(-6, 7, 4).tolist()) for _ in range(2))
        strides = tuple(rng.choice([-2, -1, 1, 2], 4).tolist())
        begin_mask, end_mask = rng.integers(0, 16, 2).tolist()
        masks = {"beginMask": begin_mask, "endMask": end_mask}
        (expected,) = in_litert("STRIDED_SLICE", DATA, [begin, end, strides], "StridedSliceOptions", **masks)
        attrs = {
            "begin": begin,
            "end": end,
            "strides": strides,
            "begin_mask": begin_mask,
            "end_mask": end_mask,
        }
        assert_same(run("STRIDED_SLICE", DATA, **attrs), expected)


@pytest.mark.parametrize(
    ("ellipsis", "new_axis", "shrink"), [(1, 0, 4), (2, 1, 0), (2, 4, 1), (4, 2, 1), (0, 2, 4)]
)
def test_strided_slice_masks(ellipsis, new_axis, shrink):
    begin, end = (1, 0, 1), (2, 2, 3)
    masks = {"ellipsisMask": ellipsis, "newAxisMask": new_axis, "shrinkAxisMask": shrink}
    (expected,) = in_litert("STRIDED_SLICE", DATA, [begin, end, (1, 1, 1)], "StridedSliceOptions", **masks)
    attrs = {"ellipsis_mask": ellipsis, "new_axis_mask": new_axis, "shrink_axis_mask": shrink}
    assert_same(run("STRIDED_SLICE", DATA, begin=begin, end=end, **attrs), expected)


@pytest.mark.parametrize(("begin", "end", "stride"), [(1, 2, 1), (-4, 2, 1), (3, -2, -1), (-1, -4, -2)])
def test_strided_slice_offset(begin, end, stride):
    row, arguments = DATA[0, 0, 0], [(begin,), (end,), (stride,)]
    (expected,) = in_litert("STRIDED_SLICE", row, arguments, "StridedSliceOptions", offset=True)
    assert_same(
        run("STRIDED_SLICE", row, begin=(begin,), end=(end,), strides=(stride,), offset=True), expected
    )


@pytest.mark.parametrize(("axis", "batch_dims"), [(1, 1), (2, 1), (3, 2), (-1, -1)])
def test_gather_in_batches(axis, batch_dims):
    indices = np.random.default_rng(0).integers(0, 3, (2, 3, 2), np.int32)
    (expected,) = in_litert("GATHER", DATA, [indices], "GatherOptions", axis=axis, batchDims=batch_dims)
    assert_same(run("GATHER", DATA, indices, axis=axis, batch_dims=batch_dims), expected)


def test_batch_to_space_with_crops():
    data, block, crops = DATA.reshape(12, 5, 2, 1), (2, 3), ((1, 2), (0, 1))
    (expected,) = in_litert("BATCH_TO_SPACE_ND", data, [block, crops])
    assert_same(run("BATCH_TO_SPACE_ND", data, block_shape=block, crops=crops), expected)


def test_top_k_among_ties():
    data, dtypes = np.random.default_rng(0).integers(0, 4, (5, 20)).astype(np.float32), (np.float32, np.int32)
    actual = run_all("TOPK_V2", data, to=list(map(plain_type, dtypes)), k=9, lower_index_first=True)
    for ours, theirs in zip(actual, in_litert("TOPK_V2", data, [9], dtypes=dtypes), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(("limit", "delta"), [(0.3, 0.1), (0.6, 0.2), (1.0, 0.1), (2.1, 0.7), (-0.9, -0.3)])
def test_the_length_of_a_float_range(limit, delta):
    (expected,) = in_litert("RANGE", np.array(0, np.float32), [limit, delta])
    actual = run("RANGE", to=plain_type(np.float32), limit=limit, delta=delta)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
