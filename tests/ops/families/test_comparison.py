import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, plain_type, quantized, run

BOOL = plain_type(bool)


def test_wide_integers_are_compared_exactly():
    first, second = np.int64([2**60, 2**60 + 1]), np.int64(2**60)
    assert run("GREATER", first, second, to=BOOL).tolist() == [False, True]


def test_quantised_values_are_compared_by_what_they_stand_for():
    first, second = quantized([4, 6, 8], np.uint8, 0.5, 2), quantized([2], np.uint8, 1.0)
    assert run("EQUAL", first, second, to=BOOL).tolist() == [False, True, False]
    assert run("LESS", first, second, to=BOOL).tolist() == [True, False, False]


def test_nan_differs_even_from_itself():
    assert run("NOT_EQUAL", [np.nan], [np.nan], to=BOOL).tolist() == [True]
    assert run("LESS_EQUAL", [np.nan], [np.nan], to=BOOL).tolist() == [False]


def test_select_broadcasts_only_beyond_nnapi():
    operands, to = ([[True], [False]], [1, 2], 9), plain_type(np.int32)
    assert run("SELECT", *operands, to=to).tolist() == [[1, 2], [9, 9]]
    assert level("SELECT", *operands, to=to) is None
    assert level("SELECT", [True], [1], [2], to=to) == 3


def test_select_refuses_mixed_kinds():
    with pytest.raises(BadDataError, match="does not take"):
        run("SELECT", [True], [1], [2.0], to=plain_type(np.int32))
