import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, run

ROW = np.float32([0, 12]).reshape(1, 1, 2, 1)


@pytest.mark.parametrize(
    ("name", "attrs", "expected"),
    [
        ("RESIZE_BILINEAR", {}, [0, 6, 12, 12]),
        ("RESIZE_BILINEAR", {"align_corners": True}, [0, 4, 8, 12]),
        ("RESIZE_BILINEAR", {"half_pixel_centers": True}, [0, 3, 9, 12]),
        ("RESIZE_NEAREST_NEIGHBOR", {}, [0, 0, 12, 12]),
    ],
)
def test_where_the_outputs_lie(name, attrs, expected):
    np.testing.assert_allclose(run(name, ROW, width=4, height=1, **attrs).ravel(), expected, 1e-6)


def test_a_scaled_size_is_rounded_down_from_float32():
    assert run("RESIZE_BILINEAR", ones(0, 10, 10, 1), width_scale=0.7, height_scale=0.19).shape == (
        0,
        1,
        7,
        1,
    )


def test_levels():
    size = {"width": 2, "height": 2}
    assert level("RESIZE_BILINEAR", ROW, **size) == 1
    assert level("RESIZE_BILINEAR", ROW, width_scale=2.0, height_scale=2.0) == 3
    assert level("RESIZE_BILINEAR", ROW, half_pixel_centers=True, **size) == 4
    assert level("RESIZE_NEAREST_NEIGHBOR", ROW.astype(np.int32), **size) is None


@pytest.mark.parametrize(
    ("image", "attrs", "message"),
    [
        (ROW, {}, "either width or width_scale"),
        (ROW, {"width": 2, "width_scale": 1.0}, "either width or width_scale"),
        (ROW, {"width": 0}, "width must be positive"),
        (ROW, {"width": 2**30}, "above the limit"),
        (ROW, {"width_scale": 0.1}, "width must be positive"),
        (ROW, {"width_scale": np.nan}, "positive and finite"),
        (ROW, {"width": 2, "align_corners": True, "half_pixel_centers": True}, "exclude each other"),
        (ones(1, 1, 0, 1), {"width": 2}, "must not be zero"),
    ],
)
def test_refusals(image, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run("RESIZE_BILINEAR", image, height=1, **attrs)
