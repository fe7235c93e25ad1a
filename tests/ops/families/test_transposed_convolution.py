import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.windows import Padding
from tests.ops.operands import cost, level, ones, run

ROW, FILTER = np.float32([1, 10]).reshape(1, 1, 2, 1), np.float32([1, 2, 3]).reshape(1, 1, 3, 1)


@pytest.mark.parametrize(
    ("attrs", "expected", "expected_level"),
    [
        ({}, [1, 2, 13, 20, 30], 3),
        ({"pad_left": 1, "pad_right": -1}, [2, 13, 20, 30, 0], 3),
        ({"padding": Padding.SAME}, [1, 2, 13, 20], 3),
        ({"padding": Padding.SAME, "output_shape": (9, 1, 3, 1)}, [2, 13, 20], 3),
        ({"padding": Padding.VALID, "output_shape": (1, 1, 5, 1)}, [1, 2, 13, 20, 30], 3),
        ({"padding": Padding.VALID, "output_shape": (1, 1, 6, 1)}, [1, 2, 13, 20, 30, 0], None),
    ],
)
def test_padding_crops_or_lengthens_the_output(attrs, expected, expected_level):
    assert run("TRANSPOSE_CONV_2D", ROW, FILTER, stride_w=2, **attrs).ravel().tolist() == expected
    assert level("TRANSPOSE_CONV_2D", ROW, FILTER, stride_w=2, **attrs) == expected_level


def test_it_is_the_adjoint_of_convolution():
    random = np.random.default_rng(0)
    shapes = (2, 7, 8, 3), (2, 4, 3, 5), (5, 3, 4, 3)
    large, small, filter_ = (random.integers(-5, 5, shape).astype(np.float32) for shape in shapes)
    attrs = {"padding": Padding.SAME, "stride_h": 2, "stride_w": 3}
    down = run("CONV_2D", large, filter_, **attrs)
    up = run("TRANSPOSE_CONV_2D", small, filter_.transpose(3, 1, 2, 0), output_shape=large.shape, **attrs)
    assert np.vdot(down, small) == np.vdot(large, up)


def test_work_counts_multiply_adds():
    assert cost("TRANSPOSE_CONV_2D", ones(1, 2, 2, 3), ones(5, 2, 2, 3), stride_w=4) == 4 * 4 * 3 * 5


@pytest.mark.parametrize(
    ("image", "attrs", "message"),
    [
        (ROW, {"stride_h": 0}, "stride_h must be positive"),
        (ROW, {"stride_w": 2**30}, "above the limit"),
        (ROW, {"pad_left": -1}, "must not be negative"),
        (ROW, {"pad_right": 4}, "positive extent"),
        (ROW, {"padding": 7}, "no padding scheme"),
        (ROW, {"padding": Padding.SAME, "output_shape": (1, 4)}, "four extents"),
        (ones(1, 1, 2, 2), {}, "does not fit 2 input channels"),
        (ones(1, 0, 2, 1), {}, "only the batch may be empty"),
    ],
)
def test_refusals(image, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run("TRANSPOSE_CONV_2D", image, FILTER, **attrs)
