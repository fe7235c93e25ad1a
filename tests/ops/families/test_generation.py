import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, plain_type, quantized, run

INT32, INT64, FLOAT = map(plain_type, (np.int32, np.int64, np.float32))


def test_fill_repeats_one_value():
    assert run("FILL", 7, shape=(2, 1)).tolist() == [[7], [7]]
    assert run("FILL", [True], shape=()).tolist() is True
    for value, shape, message in (
        ([1, 2], (2,), "one value"),
        (1, (-1,), "negative"),
        (1, (2**30,), "limit"),
    ):
        with pytest.raises(BadDataError, match=message):
            run("FILL", value, shape=shape)


def test_zeros_stand_for_zero():
    data = quantized([1, 2], np.uint8, 0.5, 9)
    assert run("ZEROS_LIKE", data).tolist() == [9, 9]
    assert run("MATRIX_DIAG", data).tolist() == [[1, 9], [9, 2]]


@pytest.mark.parametrize("bounds", [(0, 5, 2), (5, -1, -3), (3, 3, -1), (2**62, 2**62 + 3, 1)])
def test_an_integer_range_is_pythons(bounds):
    attrs = dict(zip(("start", "limit", "delta"), bounds, strict=True))
    assert run("RANGE", to=INT64, **attrs).tolist() == list(range(*bounds))


def test_a_float_range_stops_short_of_its_limit():
    assert run("RANGE", to=FLOAT, start=1, limit=2, delta=0.25).tolist() == [1, 1.25, 1.5, 1.75]


@pytest.mark.parametrize(
    ("to", "attrs", "message"),
    [
        (INT32, {"limit": 3, "delta": 0}, "not be zero"),
        (INT32, {"limit": 3, "delta": -1}, "never lead"),
        (INT32, {"limit": 2.5}, "must be int32"),
        (INT32, {"limit": 2**31 - 1}, "above the limit"),
        (FLOAT, {"limit": np.nan}, "never lead"),
        (FLOAT, {"limit": np.inf}, "never lead"),
    ],
)
def test_a_range_must_end(to, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run("RANGE", to=to, **attrs)


def test_one_hot_turns_nothing_on_for_an_index_outside_its_depth():
    assert run("ONE_HOT", [1, -1, 2], 5, 0, depth=2).tolist() == [[0, 5], [0, 0], [0, 0]]
    assert run("ONE_HOT", [1, 1, 0], 5, 0, depth=2, axis=0).tolist() == [[0, 0, 5], [5, 5, 0]]


def test_a_diagonal_is_set_in_each_oblong_matrix():
    matrices = ones(2, 2, 3, dtype=np.int32)
    result = run("MATRIX_SET_DIAG", matrices, [[5, 6], [7, 8]])
    assert result.tolist() == [[[5, 1, 1], [1, 6, 1]], [[7, 1, 1], [1, 8, 1]]]
    assert (matrices == 1).all()
    with pytest.raises(BadDataError, match="not a diagonal"):
        run("MATRIX_SET_DIAG", matrices, [5, 6])


def test_shape_and_rank_describe_any_tensor():
    assert run("SHAPE", ones(2, 0, 3), to=INT64).tolist() == [2, 0, 3]
    assert run("SHAPE", 1.0, to=INT32).tolist() == []
    assert run("RANK", ones(2, 0, 3), to=INT32).tolist() == 3
    assert [level("RANK", ones(1, dtype=each), to=INT32) for each in (np.bool_, np.int64)] == [4, None]


def test_broadcast_args_broadcasts_two_shapes():
    assert run("BROADCAST_ARGS", [2, 1, 0], [3, 1]).tolist() == [2, 3, 0]
    with pytest.raises(BadDataError, match="do not broadcast"):
        run("BROADCAST_ARGS", [2], [3])
