import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, plain_type, quantized, quantized_type, run


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        ((2, 3, 4), (4, -1), (4, 6)),
        ((1, 1), (), ()),
        ((), (-1, 1), (1, 1)),
        ((0, 6), (-1, 3), (0, 3)),
        ((0, 6), (0, -1, 2), (0, 3, 2)),
    ],
)
def test_reshape_works_out_the_missing_extent(source, shape, expected):
    assert run("RESHAPE", ones(*source), shape=shape).shape == expected


@pytest.mark.parametrize("shape", [(4,), (-1, 4), (-1, -1), (-2, -3), (0, -1), ((2, 3),), (1,) * 8 + (6,)])
def test_reshape_refuses_a_shape_that_does_not_hold_the_elements(shape):
    with pytest.raises(BadDataError, match="RESHAPE"):
        run("RESHAPE", ones(2, 3), shape=shape)


def test_reshape_cannot_requantize():
    with pytest.raises(BadDataError, match="scale and zero point"):
        run("RESHAPE", quantized([1], np.int8, 0.5), to=quantized_type(np.int8, 0.25), shape=(1,))


def test_levels_of_reshape_follow_type_and_rank():
    dtypes = np.float32, np.float16, np.int32, np.int64, np.bool_
    assert [level("RESHAPE", ones(2, dtype=each), shape=(2,)) for each in dtypes] == [1, 3, 6, None, None]
    assert level("RESHAPE", ones(2), shape=(1, 1, 1, 1, 2)) is None
    assert level("RESHAPE", ones(0), shape=(0, 2)) == 3


def test_squeeze_drops_the_named_axes_or_else_all_of_extent_one():
    assert run("SQUEEZE", ones(1, 2, 1)).shape == (2,)
    assert run("SQUEEZE", ones(1, 2, 1), axes=(-1, 2)).shape == (1, 2)
    assert run("SQUEEZE", ones(1, 1)).shape == (1,)
    assert run("SQUEEZE", ones(1, 1), to_scalar=True).shape == ()
    with pytest.raises(BadDataError, match="cannot be squeezed"):
        run("SQUEEZE", ones(1, 2), axes=(1,))


def test_expand_dims_counts_its_axis_in_the_result():
    for axis in range(-3, 3):
        assert run("EXPAND_DIMS", ones(2, 3), axis=axis).shape == np.expand_dims(ones(2, 3), axis).shape
    with pytest.raises(BadDataError, match="axis 3 is out of range"):
        run("EXPAND_DIMS", ones(2, 3), axis=3)


def test_bitcast_splits_and_joins_along_a_last_axis():
    assert run("BITCAST", [1.0], to=plain_type(np.uint32)).tolist() == [0x3F800000]
    parts = run("BITCAST", np.int32(0x04030201), to=plain_type(np.uint8))
    assert parts.tolist() == [1, 2, 3, 4]
    assert run("BITCAST", parts[::-1], to=plain_type(np.int32)).tolist() == 0x01020304
    with pytest.raises(BadDataError, match="must have 4 elements"):
        run("BITCAST", parts[:3], to=plain_type(np.int32))
