import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import ones, plain_type, quantized, run, run_all

RAMP = np.float32(np.arange(6)[:, None] * 10 + np.arange(8))[None, :, :, None]
"""10 * y + x."""


@pytest.mark.parametrize("samples", [0, 1, 5])
def test_aligned_bins_of_a_ramp_are_its_values_at_their_centres(samples):
    attrs = {"output_h": 2, "output_w": 3, "stride_h": 2.0, "stride_w": 4.0}
    pooled = run("ROI_ALIGN", RAMP, [[2.0, 1, 26, 9]], [0], **attrs, samples_h=samples, samples_w=samples)
    np.testing.assert_allclose(pooled[0, :, :, 0], [[16.5, 18.5, 20.5], [36.5, 38.5, 40.5]], rtol=1e-6)


def test_pooled_bins_overlap_and_are_zero_beyond_the_map():
    boxes = [[0.0, 0, 4, 0], [6, 5, 8, 5]]
    pooled = run("ROI_POOLING", -1 - RAMP, boxes, [0, 0], output_h=1, output_w=3)
    assert pooled[:, 0, :, 0].tolist() == [[-1, -2, -4], [-57, -58, 0]]


@pytest.mark.parametrize("name", ["ROI_ALIGN", "ROI_POOLING"])
def test_a_wide_map_can_become_a_tall_one(name):
    pooled = run(name, ones(1, 1, 10**5, 1), [[0.0, 0, 2, 0]], [0], output_h=10**5, output_w=1)
    np.testing.assert_allclose(pooled, ones(1, 10**5, 1, 1), strict=True)


@pytest.mark.parametrize("name", ["ROI_ALIGN", "ROI_POOLING"])
@pytest.mark.parametrize(
    ("box", "image", "attrs", "message"),
    [
        ([0, 0, 1, 1], 1, {}, "batch index 1"),
        ([0, 0, 1, 1], -1, {}, "batch index -1"),
        ([0, 2, 1, 1], 0, {}, "lower corner first"),
        ([0, 0, np.nan, 1], 0, {}, "lower corner first"),
        ([-1, 0, 1, 1], 0, {}, "leaves the feature map"),
        ([0, 0, 1, 7], 0, {}, "leaves the feature map"),
        ([0, 0, 1, 1], 0, {"stride_w": 0}, "stride_w must be positive"),
        ([0, 0, 1, 1], 0, {"output_w": 2**30}, "bytes"),
        ([0, 0, 1, 1], 0, {"samples_h": 2**30}, "samples_h"),
    ],
)
def test_bad_regions(name, box, image, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, RAMP, np.float32([box]), [image], **{"output_h": 2, "output_w": 2, **attrs})


def test_quantised_boxes_are_in_eighths():
    inputs = quantized(RAMP, np.uint8, 1), quantized([[0, 0, 4, 4]], np.uint16, 0.25), [0]
    with pytest.raises(BadDataError, match=r"scale 0\.125"):
        run("ROI_ALIGN", *inputs, output_h=1, output_w=1)


def keypoints(heatmaps):
    return run_all("HEATMAP_MAX_KEYPOINT", heatmaps, [[10.0, 20, 15, 30]], to=[plain_type(np.float32)] * 2)


def test_the_top_of_a_quadratic_is_found_between_cells():
    y, x = np.indices((5, 5)) - np.array([2.25, 1.375])[:, None, None]
    maps = np.dstack([3 - x * x - 2 * y * y + x * y / 2, np.ones((5, 5))])
    scores, points = keypoints(np.float32([maps]))
    np.testing.assert_allclose(scores, [[3, 1]], rtol=1e-6)
    np.testing.assert_allclose(points, [[[11.875, 25.5], [10.5, 21]]], rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (1, 3, 4, 2)])
def test_bad_heatmaps(shape):
    with pytest.raises(BadDataError, match="square and at least 2 by 2"):
        keypoints(ones(*shape))
