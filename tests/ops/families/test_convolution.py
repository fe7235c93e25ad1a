import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import cost, ones, quantized, run

IMAGE = ones(1, 4, 4, 4)


def test_each_group_sees_only_its_own_channels():
    image, filter_ = np.float32([1, 2, 10, 20]).reshape(1, 1, 1, 4), ones(4, 1, 1, 2)
    assert run("GROUPED_CONV_2D", image, filter_, groups=2).ravel().tolist() == [3, 3, 30, 30]


def test_hybrid_depthwise_scales_follow_the_last_axis():
    filter_ = quantized(ones(1, 1, 1, 4), np.int8, [1, 2, 3, 4], axis=3)
    result = run("DEPTHWISE_CONV_2D", [[[[0.5, 10.0]]]], filter_, depth_multiplier=2)
    assert result.ravel().tolist() == [0.5, 1, 30, 40]


def test_work_counts_multiply_adds():
    assert cost("CONV_2D", IMAGE, ones(5, 3, 3, 4)) == 2 * 2 * 5 * 9 * 4
    assert cost("DEPTHWISE_CONV_2D", IMAGE, ones(1, 3, 3, 4)) == 2 * 2 * 4 * 9


@pytest.mark.parametrize(
    ("name", "filter_", "attrs", "message"),
    [
        ("CONV_2D", ones(1, 1, 1, 3), {}, "does not fit 4 input channels"),
        ("CONV_2D", ones(0, 1, 1, 4), {}, "must not be empty"),
        ("CONV_2D", ones(1, 2, 2, 4), {"dilation_h": 0}, "dilation_h must be positive"),
        ("CONV_2D", ones(1, 2, 2, 4), {"dilation_w": 4}, "a window of 5"),
        ("DEPTHWISE_CONV_2D", ones(1, 1, 1, 8), {}, "does not fit"),
        ("GROUPED_CONV_2D", ones(3, 1, 1, 2), {"groups": 2}, "in 2 groups"),
        ("GROUPED_CONV_2D", ones(2, 1, 1, 2), {"groups": 0}, "in 0 groups"),
    ],
)
def test_refusals(name, filter_, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, IMAGE, filter_, **attrs)
