import numpy as np
import pytest

from nnsched.ops.fixed_point import divide_by_root, rescale, shift_right, sigmoid, tanh

EVERY_INT16 = np.arange(-(2**15), 2**15)


def test_sigmoid_is_close_everywhere():
    np.testing.assert_allclose(sigmoid(EVERY_INT16), 2**15 / (1 + np.exp(-EVERY_INT16 / 2**12)), atol=8)


@pytest.mark.parametrize("whole_bits", range(7))
def test_tanh_is_close_everywhere(whole_bits):
    exact = np.tanh(EVERY_INT16 / 2 ** (15 - whole_bits))
    np.testing.assert_allclose(tanh(EVERY_INT16, whole_bits), exact * 2**15, atol=16)


@pytest.mark.parametrize("square", [1, 2, 3, 16, 63, 64, 1000, 2**27, 2**29 - 1, 2**30])
def test_division_by_a_root(square):
    values = EVERY_INT16[::257] << 10
    np.testing.assert_allclose(divide_by_root(values, square), values / square**0.5, rtol=1e-5, atol=1)


def test_rounding_and_saturation():
    assert shift_right(np.array([-6, -5, 5, 6]), 2).tolist() == [-2, -1, 1, 2]
    assert rescale(np.array([-100, 7]), 3.0).tolist() == [-300, 21]
    assert rescale(np.array([2**31 - 1]), 1e-30).tolist() == [0]
    assert (rescale(np.array([-(2**40), 2**40]), np.inf) * [-1, 1] >= 2**30).all()
