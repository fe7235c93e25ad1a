import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.numeric import Activation
from tests.ops.operands import level, ones, quantized, quantized_type, run

DIVIDENDS, DIVISORS = [7, -7, 7, -7, 5, -(2**31)], [2, 2, -2, -2, 0, -1]


@pytest.mark.parametrize(
    ("name", "attrs", "expected"),
    [
        ("DIV", {}, [3, -4, -4, 3, 0, -(2**31)]),
        ("DIV", {"truncate": True}, [3, -3, -3, 3, 0, -(2**31)]),
        ("FLOOR_DIV", {}, [3, -4, -4, 3, 0, -(2**31)]),
        ("FLOOR_MOD", {}, [1, 1, -1, -1, 0, 0]),
    ],
)
def test_integer_division_is_defined_everywhere(name, attrs, expected):
    assert run(name, DIVIDENDS, DIVISORS, **attrs).tolist() == expected


@pytest.mark.parametrize(
    ("name", "first", "second", "expected"),
    [
        ("ADD", [2**24, 2**31 - 1], [1], [2**24 + 1, -(2**31)]),
        ("SUB", np.int64([2**60]), np.int64([1]), [2**60 - 1]),
        ("MUL", [[1], [2]], [3, 4], [[3, 4], [6, 8]]),
        ("MAXIMUM", [1, 5], 3, [3, 5]),
        ("MINIMUM", [1, 5], 3, [1, 3]),
        ("POW", [3, -2], [19, 3], [3**19, -8]),
        ("POW", [2, -1, -1, 1, 0], [-1, -3, -2, -5, -1], [0, -1, 1, 1, 0]),
        ("POW", [7, 10, 2, 9], [11.0, 0.5, -1.0, 40.0], [7**11, 3, 0, 2**31 - 1]),
        ("DIV", [1.0, -1.0], 0.0, [np.inf, -np.inf]),
        ("FLOOR_DIV", [7.5, -7.5], 2.0, [3, -4]),
        ("FLOOR_MOD", [7.5, -7.5], 2.0, [1.5, 0.5]),
        ("SQUARED_DIFFERENCE", [1, 7], 4, [9, 9]),
        ("ATAN2", [0.0, 1.0], [-1.0, 0.0], np.float32([np.pi, np.pi / 2]).tolist()),
        ("BITWISE_XOR", [12, -1], 10, [6, -11]),
        ("RIGHT_SHIFT", [-8, 8, 8, -8], [1, -1, 99, 99], [-4, 8, 0, -1]),
        ("ADD", 1.5, 2.0, 3.5),
    ],
)
def test_exact_results(name, first, second, expected):
    assert run(name, first, second).tolist() == expected


def test_an_activation_keeps_wide_integers_exact():
    assert run("ADD", np.int64([2**60, -5]), np.int64(1), activation=Activation.RELU).tolist() == [
        2**60 + 1,
        0,
    ]


def test_add_n_takes_any_number_of_terms():
    assert run("ADD_N", [1, 2]).tolist() == [1, 2]
    assert run("ADD_N", [1, 2], [10, 20], [100, 200]).tolist() == [111, 222]


def test_an_empty_axis_broadcasts_against_one():
    assert run("ADD", ones(0, 1), ones(1, 3)).shape == (0, 3)


def test_levels():
    half = quantized([1], np.uint8, 0.5)
    assert level("ADD", [1], [1]) == 4
    assert level("MUL", half, half) == 1
    assert level("MUL", half, half, to=quantized_type(np.uint8, 0.25)) is None
    assert level("ADD", [1], [1], activation=Activation.RELU) is None
    assert level("ADD", ones(1, 1, 1, 1, 1), [1.0]) is None
    assert level("MAXIMUM", ones(1, 1, 1, 1, 1), [1.0]) == 3
    assert level("DIV", [1], [1], truncate=True) is None
    assert level("DIV", half, half) is None
    assert level("FLOOR_DIV", [1.0], [1.0]) is None


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("ADD", (ones(2, 3), ones(2)), {}, r"\[2, 3\] and \[2\] do not broadcast"),
        ("ADD", (ones(0), ones(2)), {}, "do not broadcast"),
        ("ADD", (ones(2**16, 1), ones(2**16)), {}, "above the limit"),
        ("ADD", ([1.0], [1]), {}, "does not take"),
        ("MUL", ([1.0], [1.0]), {"activation": 4}, "no fused activation 4"),
        ("ADD_N", (ones(2), ones(1)), {}, "one shape"),
    ],
)
def test_refusals(name, inputs, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, *inputs, **attrs)
