import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, quantized, run


def test_pad_uses_what_stands_for_zero_which_needs_level_3():
    shifted = quantized([9], np.uint8, 0.5, 7)
    assert run("PAD", shifted, paddings=((1, 2),)).tolist() == [7, 9, 7, 7]
    assert level("PAD", shifted, paddings=((1, 2),)) == 3
    assert level("PAD", quantized([9], np.uint8, 0.5), paddings=((1, 2),)) == 2


def test_pad_takes_empty_tensors_and_scalars():
    assert run("PAD", ones(0, 1), paddings=((1, 0), (0, 1))).tolist() == [[0, 0]]
    assert run("PAD", 3, paddings=()).tolist() == 3


def test_the_pad_value_is_a_stored_one():
    data = quantized([9], np.int8, 0.5, 7)
    assert run("PAD_V2", data, paddings=((1, 0),), pad_value=-128).tolist() == [-128, 9]
    assert run("PAD_V2", [1.0], paddings=((0, 1),), pad_value=-np.inf).tolist() == [1, -np.inf]
    for value in (128, 0.5, np.nan):
        with pytest.raises(BadDataError, match="cannot store"):
            run("PAD_V2", data, paddings=((1, 0),), pad_value=value)


@pytest.mark.parametrize(
    ("paddings", "message"),
    [((1, 1), "shape"), (((1, 1, 1),), "shape"), (((0, -1),), "negative"), (((2**31, 0),), "limit")],
)
def test_bad_paddings_are_refused(paddings, message):
    with pytest.raises(BadDataError, match=message):
        run("PAD", ones(2), paddings=paddings)


def test_a_mirror_reaches_no_farther_than_the_data():
    assert run("MIRROR_PAD", [1, 2, 3], paddings=((2, 1),), mode=0).tolist() == [3, 2, 1, 2, 3, 2]
    assert run("MIRROR_PAD", [1, 2, 3], paddings=((3, 1),), mode=1).tolist() == [3, 2, 1, 1, 2, 3, 3]
    for mode, amount, message in ((0, 3, "at most 2"), (1, 4, "at most 3"), (2, 0, "no mirror mode")):
        with pytest.raises(BadDataError, match=message):
            run("MIRROR_PAD", [1, 2, 3], paddings=((0, amount),), mode=mode)
