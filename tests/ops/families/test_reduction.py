import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, plain_type, quantized, quantized_type, run

TABLE = [[3, 9, 9], [7, -1, -1]]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("name", "axis", "expected"),
    [("ARGMAX", 0, [1, 0, 0]), ("ARGMAX", -1, [1, 0]), ("ARGMIN", 0, [0, 1, 1]), ("ARGMIN", 1, [0, 1])],
)
def test_the_first_extreme_wins(name, axis, expected, dtype):
    for table in (TABLE, np.float16(TABLE), quantized(TABLE, np.int8, 0.5, 4)):
        result = run(name, table, to=plain_type(dtype), axis=axis)
        assert (result.tolist(), result.dtype) == (expected, dtype)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("REDUCE_SUM", [21, 5]),
        ("REDUCE_PROD", [243, 7]),
        ("REDUCE_MAX", [9, 7]),
        ("REDUCE_MIN", [3, -1]),
        ("MEAN", [7, 1]),
    ],
)
def test_integer_reductions_take_a_repeated_axis_once(name, expected):
    assert run(name, TABLE, axes=(1, -1)).tolist() == expected


def test_an_integer_mean_rounds_towards_zero_and_does_not_overflow():
    assert run("MEAN", [[-3, -4], [2**31 - 1] * 2], axes=(1,)).tolist() == [-3, 2**31 - 1]


def test_shapes_when_no_axis_is_left():
    assert run("REDUCE_SUM", TABLE, axes=(0, 1)).tolist() == [26]
    assert run("REDUCE_SUM", TABLE, axes=(0, 1), to_scalar=True).tolist() == 26
    assert run("REDUCE_SUM", TABLE, axes=(0, 1), keep_dims=True).tolist() == [[26]]
    assert run("REDUCE_SUM", 5, axes=(0,), to_scalar=True).tolist() == 5
    assert run("ARGMAX", [1, 5]).tolist() == [1]
    assert run("ARGMAX", [1, 5], to_scalar=True).tolist() == 1


def test_no_axes_reduce_nothing():
    assert run("MEAN", TABLE, axes=()).tolist() == TABLE


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("REDUCE_SUM", np.float32, 0),
        ("REDUCE_PROD", np.float32, 1),
        ("REDUCE_MAX", np.float32, -np.inf),
        ("REDUCE_MIN", np.int32, 2**31 - 1),
        ("REDUCE_ALL", bool, True),
        ("REDUCE_ANY", bool, False),
        ("MEAN", np.float32, np.nan),
        ("MEAN", np.int32, 0),
    ],
)
def test_reducing_an_empty_axis(name, dtype, expected):
    np.testing.assert_array_equal(run(name, ones(0, 2, dtype=dtype), axes=(0,)), [expected] * 2)


@pytest.mark.parametrize(
    ("exclusive", "reverse", "expected"),
    [(False, False, [1, 3, 7]), (True, False, [0, 1, 3]), (False, True, [7, 6, 4]), (True, True, [6, 4, 0])],
)
def test_cumsum(exclusive, reverse, expected):
    assert run("CUMSUM", [[1, 2, 4]], axis=-1, exclusive=exclusive, reverse=reverse).tolist() == [expected]


def test_levels():
    stored = quantized([[1]], np.uint8, 0.5)
    assert level("MEAN", stored, axes=(0,)) == 2
    assert level("MEAN", stored, axes=(0,), to=quantized_type(np.uint8, 0.25)) is None
    assert level("MEAN", stored, axes=(0, 1), to_scalar=True) is None
    assert level("REDUCE_SUM", stored, axes=(0,)) is None
    assert level("ARGMAX", stored, to=plain_type(np.int64)) is None


@pytest.mark.parametrize(
    ("name", "values", "attrs", "message"),
    [
        ("MEAN", TABLE, {"axes": (2,)}, "axis 2 is out of range for rank 2"),
        ("MEAN", TABLE, {"axes": ((0,),)}, "flat list"),
        ("ARGMIN", TABLE, {"axis": -3}, "out of range"),
        ("ARGMAX", ones(2, 0, dtype=np.int32), {}, "must not be empty"),
        ("CUMSUM", 1, {}, "out of range for rank 0"),
    ],
)
def test_refusals(name, values, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, values, **attrs)
