import numpy as np
import pytest

from tests.ops.operands import level, ones, plain_type, quantized, quantized_type, run


@pytest.mark.parametrize(
    ("values", "to", "expected"),
    [
        ([1.9, -1.9, np.nan, np.inf, -1e20], plain_type(np.int32), [1, -1, 0, 2**31 - 1, -(2**31)]),
        ([np.inf, -np.inf], plain_type(np.int64), [2**63 - 1024, -(2**63)]),
        ([-1, 300], quantized_type(np.uint8, 4.0, 9), [0, 255]),
        ([-1, 300], plain_type(np.uint8), [255, 44]),
        (np.int64([2**32 + 5]), plain_type(np.int32), [5]),
        ([2**24 + 1], plain_type(np.int64), [2**24 + 1]),
        ([0.0, 0.1, -2.0], plain_type(bool), [False, True, True]),
        ([True, False], plain_type(np.float32), [1, 0]),
        (quantized([7], np.uint8, 0.5, 3), plain_type(np.float16), [7]),
    ],
)
def test_cast(values, to, expected):
    assert run("CAST", values, to=to).tolist() == expected


def test_quantize_rounds_halves_away_and_saturates():
    values = [0.25, -0.25, 1e9, -np.inf, np.nan]
    assert run("QUANTIZE", values, to=quantized_type(np.int8, 0.5, 3)).tolist() == [4, 2, 127, -128, 3]


def test_requantising_to_the_other_sign_is_exact():
    unsigned = quantized(range(256), np.uint8, 0.1, 130)
    assert run("QUANTIZE", unsigned, to=quantized_type(np.int8, 0.1, 2)).tolist() == list(range(-128, 128))


def test_dequantize_follows_the_channel_axis():
    weights = quantized([[1, 2], [3, 4]], np.int8, [0.5, 2], axis=1)
    assert run("DEQUANTIZE", weights, to=plain_type(np.float32)).tolist() == [[0.5, 4], [1.5, 8]]


def test_levels():
    signed, floats = quantized([1], np.int8, 0.5), plain_type(np.float32)
    assert level("DEQUANTIZE", signed, to=floats) == 4
    assert level("DEQUANTIZE", ones(1, dtype=np.float16), to=floats) is None
    assert level("QUANTIZE", signed, to=quantized_type(np.uint8, 0.5)) is None
    assert level("CAST", [True]) == level("CAST", signed) == 4
    assert level("CAST", [True], to=floats) is None
    assert level("CAST", np.int64([1])) is None
