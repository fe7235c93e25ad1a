import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.windows import Padding
from tests.ops.operands import cost, level, ones, quantized, quantized_type, run

STATISTICS = {
    "AVERAGE_POOL_2D": np.mean,
    "MAX_POOL_2D": np.max,
    "L2_POOL_2D": lambda window, axis: np.sqrt(np.mean(window**2, axis)),
}
WINDOW = {"filter_h": 3, "filter_w": 2}


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 1e-3)])
@pytest.mark.parametrize("nchw", [False, True])
def test_each_window_ignores_the_padding(name, dtype, tolerance, nchw):
    image = np.random.default_rng(0).normal(size=(2, 6, 7, 3)).astype(dtype)
    expected = np.empty((2, 4, 3, 3))
    for y, x in np.ndindex(4, 3):
        window = image[:, max(0, 2 * y - 2) : 2 * y + 1, max(0, 3 * x - 1) : 3 * x + 1]
        expected[:, y, x] = STATISTICS[name](window.astype(float), (1, 2))
    order = (0, 3, 1, 2) if nchw else (0, 1, 2, 3)
    steps = {"stride_h": 2, "stride_w": 3, "pad_top": 2, "pad_bottom": 1, "pad_left": 1}
    result = run(name, image.transpose(order), nchw=nchw, **WINDOW, **steps)
    np.testing.assert_allclose(result, expected.transpose(order), rtol=tolerance)


def test_float16_sums_do_not_overflow():
    image = np.full((1, 3, 2, 1), 60000, np.float16)
    assert run("AVERAGE_POOL_2D", image, **WINDOW).item() == 60000


def test_a_vast_window_costs_no_more_than_the_image():
    image = np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1)
    vast = {"filter_h": 2**31 - 1, "filter_w": 2**31 - 1, "padding": Padding.SAME}
    assert run("AVERAGE_POOL_2D", image, **vast).ravel().tolist() == [1.5] * 4
    assert cost("AVERAGE_POOL_2D", image, **vast) == 16


@pytest.mark.parametrize("name", STATISTICS)
def test_an_empty_batch(name):
    assert run(name, ones(0, 4, 4, 2), **WINDOW).shape == (0, 2, 3, 2)


def test_levels():
    image = ones(1, 3, 3, 3)
    assert level("AVERAGE_POOL_2D", image, **WINDOW) == 1
    assert level("AVERAGE_POOL_2D", image, nchw=True, **WINDOW) == 3
    assert level("AVERAGE_POOL_2D", quantized(image, np.int8, 1), **WINDOW) == 4
    assert level("MAX_POOL_2D", quantized(image, np.int16, 1), **WINDOW) is None


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"stride_w": 0}, "stride_w must be positive"),
        ({"stride_w": 2**70}, "32 bits"),
        ({"filter_h": 0}, "positive size"),
        ({"filter_h": 5}, "a window of 5 does not fit an extent of 4"),
        ({"pad_left": 2}, "smaller than the window"),
        ({"pad_top": -1}, "must not be negative"),
        ({"padding": 3}, "no padding scheme 3"),
        ({"padding": Padding.SAME, "pad_top": 1}, "not both"),
        ({"activation": -1}, "no fused activation"),
        ({"to": quantized_type(np.uint8, 2)}, "scale and zero point of the input"),
    ],
)
def test_refusals(attrs, message):
    with pytest.raises(BadDataError, match=message):
        run("MAX_POOL_2D", quantized(ones(1, 4, 4, 1), np.uint8, 1), **WINDOW | attrs)
