import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, run

DATA = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_slice_runs_to_the_end_for_a_size_of_minus_one():
    result = run("SLICE", DATA, begin=(1, 1, 2), size=(1, -1, 1))
    assert result.tolist() == [[[18], [22]]]
    assert np.shares_memory(result, DATA)
    assert run("SLICE", DATA, begin=(2, 0, 0), size=(-1, 0, 4)).shape == (0, 0, 4)


@pytest.mark.parametrize(("begin", "size"), [(-1, 1), (2, 2), (4, -1), (1, -2)])
def test_slice_stays_inside(begin, size):
    with pytest.raises(BadDataError, match="leaves an extent of 3"):
        run("SLICE", [1, 2, 3], begin=(begin,), size=(size,))


@pytest.mark.parametrize(
    ("attrs", "subscript"),
    [
        ({"begin": (-9, 1), "end": (9, -1)}, np.s_[:, 1:-1]),
        ({"begin": (9, 2), "end": (-9, 0), "strides": (-1, -2)}, np.s_[::-1, 2:0:-2]),
        ({"begin": (1, 1), "end": (1, 1), "begin_mask": 1, "end_mask": 2}, np.s_[:1, 1:]),
        ({"begin": (1,), "end": (0,)}, np.s_[:0]),
        ({"begin": (-1,), "end": (0,), "shrink_axis_mask": 1}, np.s_[-1]),
        ({"begin": (0, 2), "end": (0, 3), "ellipsis_mask": 1, "shrink_axis_mask": 2}, np.s_[..., 2]),
        (
            {"begin": (0, 0, 1), "end": (0, 0, 3), "ellipsis_mask": 2, "new_axis_mask": 1},
            np.s_[None, ..., 1:3],
        ),
        ({"begin": (1, 1), "end": (1, 2), "offset": True}, np.s_[1:2, 1:3]),
        ({"begin": (0, -2), "end": (1, 2), "offset": True}, np.s_[:1, 1:3]),
        ({"begin": (0, 1), "end": (1, -2), "strides": (1, -1), "offset": True}, np.s_[:1, 1::-1]),
    ],
)
def test_strided_slice_is_a_view_by_numpys_rules(attrs, subscript):
    result = run("STRIDED_SLICE", DATA, **attrs)
    np.testing.assert_array_equal(result, DATA[subscript], strict=True)
    assert np.shares_memory(result, DATA) or not result.size


def test_dropping_every_axis_gives_a_scalar_only_if_asked():
    attrs = {"begin": (1, 2, 3), "end": (2, 3, 4), "shrink_axis_mask": 7}
    assert run("STRIDED_SLICE", DATA, **attrs).tolist() == [23]
    assert run("STRIDED_SLICE", DATA, **attrs, to_scalar=True).tolist() == 23


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"strides": (1, 0)}, "must not be zero"),
        ({"strides": (1,)}, "must have 2 values"),
        ({"ellipsis_mask": 3}, "only one bit"),
        ({"shrink_axis_mask": 2}, "index 3 is out of range"),
        ({"shrink_axis_mask": 1, "strides": (-1, 1)}, "positive stride"),
        ({"begin": (0,) * 4, "end": (1,) * 4}, "more axes"),
    ],
)
def test_bad_strided_slices_are_refused(attrs, message):
    with pytest.raises(BadDataError, match=message):
        run("STRIDED_SLICE", DATA, **{"begin": (0, 3), "end": (1, 4), **attrs})


def test_nnapi_has_only_the_plain_strided_slice():
    plain = {"begin": (0, 0, 0), "end": (1, 3, 4)}
    assert level("STRIDED_SLICE", DATA, **plain, shrink_axis_mask=1) == 2
    for beyond in (
        {"shrink_axis_mask": 2},
        {"ellipsis_mask": 1},
        {"offset": True},
        {"begin": (0,), "end": (1,)},
    ):
        assert level("STRIDED_SLICE", DATA, **plain | beyond) is None


@pytest.mark.parametrize(("start", "expected"), [(1, [0, 8, 9, 0]), (7, [0, 0, 8, 9]), (-1, [8, 9, 0, 0])])
def test_an_update_is_moved_inside_and_leaves_its_input_alone(start, expected):
    data = np.zeros(4, np.int32)
    assert run("DYNAMIC_UPDATE_SLICE", data, [8, 9], [start]).tolist() == expected
    assert not data.any()


def test_an_update_must_fit():
    with pytest.raises(BadDataError, match="does not fit"):
        run("DYNAMIC_UPDATE_SLICE", [0], [8, 9], [0])
