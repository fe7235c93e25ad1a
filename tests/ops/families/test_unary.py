import math

import numpy as np
import pytest

from tests.ops.operands import level, ones, quantized, quantized_type, run


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ROUND", [0.5, 1.5, 2.5, -0.6], [0, 2, 2, -1]),
        ("CEIL", [0.1, -1.9], [1, -1]),
        ("SIGN", [-3, 0, 7], [-1, 0, 1]),
        ("SQUARE", [-3, 4097], [9, 4097**2]),
        ("ABS", [-(2**31) + 1], [2**31 - 1]),
        ("NEG", np.int64([2**60 + 1]), [-(2**60) - 1]),
        ("RELU_0_TO_1", [-1.0, 0.25, 2.0], [0, 0.25, 1]),
        ("COS", [0.0, np.pi], [1, -1]),
        ("LOGISTIC", [-1e4, 0.0, 1e4], [0, 0.5, 1]),
        ("HARD_SWISH", [-4.0, 3e38], np.float32([0, 3e38]).tolist()),
        ("RSQRT", [0.0, 4.0], [np.inf, 0.5]),
        ("RELU", -2.0, 0),
    ],
)
def test_exact_results(name, values, expected):
    assert run(name, values).tolist() == expected


def test_leaky_relu_scales_only_negatives():
    assert run("LEAKY_RELU", [-2.0, 3.0], alpha=1.5).tolist() == [-3, 3]


@pytest.mark.parametrize(("approximate", "tolerance"), [(False, 5e-7), (True, 5e-4)])
def test_gelu_follows_the_error_function(approximate, tolerance):
    values = np.linspace(-8, 8, 401, dtype=np.float32)
    expected = [x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in values.tolist()]
    np.testing.assert_allclose(run("GELU", values, approximate=approximate), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "to", "expected"),
    [
        ("LOGISTIC", (np.uint8, 1 / 256, 0), 1),
        ("LOGISTIC", (np.int8, 1 / 256, -128), 4),
        ("LOGISTIC", (np.uint8, 1 / 255, 0), None),
        ("TANH", (np.uint8, 1 / 128, 128), 3),
        ("TANH", (np.int8, 1 / 128, 0), 4),
        ("TANH", (np.int8, 1 / 128, 1), None),
        ("TANH", (np.int16, 2**-15, 0), None),
        ("RELU", (np.uint8, 0.5, 0), 1),
        ("RELU", (np.uint8, 0.25, 0), None),
        ("RSQRT", (np.int8, 0.25, 0), 7),
        ("EXP", (np.int8, 0.25, 0), None),
    ],
)
def test_the_level_depends_on_the_quantisation(name, to, expected):
    assert level(name, quantized([1], to[0], 0.5), to=quantized_type(*to)) == expected


def test_only_the_oldest_operations_limit_the_rank():
    deep = ones(1, 1, 1, 1, 1)
    assert [level(name, deep) for name in ("RELU", "FLOOR", "EXP", "ELU")] == [None, None, 3, 4]
