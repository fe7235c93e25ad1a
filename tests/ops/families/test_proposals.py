import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import ones, plain_type, run, run_all

TRANSFORM = "AXIS_ALIGNED_BBOX_TRANSFORM"


def test_boxes_move_for_each_class_and_stop_at_their_own_image():
    deltas = [[0.5, 0, 0, 0, 0, 0, np.log(8), np.log(8)]]
    moved = run(TRANSFORM, [[2.0, 2, 6, 4]], deltas, [1], [[99.0, 99], [5, 9]])
    assert moved.tolist() == [[4, 2, 8, 4, 0, 0, 9, 5]]


@pytest.mark.parametrize(
    ("box", "columns", "image", "message"),
    [([0, 0, 1, 1], 4, 1, "batch index"), ([2, 0, 1, 1], 4, 0, "corner"), ([0, 0, 1, 1], 6, 0, "4 columns")],
)
def test_bad_transforms(box, columns, image, message):
    with pytest.raises(BadDataError, match=message):
        run(TRANSFORM, np.float32([box]), ones(1, columns), [image], ones(1, 2))


def propose(deltas=(2, 1, 4, 4), **attrs):
    """One anchor at four places in a row, each overlapping the next by a third, in two images."""
    scores = np.float32([[1, 4, 3, 2], [1, 2, 3, 4]]).reshape(2, 1, 4, 1)
    inputs = scores, 0 * ones(*deltas), [[0.0, 0, 4, 4]], [[4.0, 10], [4, 7]]
    attrs = {"stride_h": 1.0, "stride_w": 2.0, "iou_threshold": 0.3, **attrs}
    types = [plain_type(dtype) for dtype in (np.float32, np.float32, np.int32)]
    scores, boxes, images = run_all("GENERATE_PROPOSALS", *inputs, to=types, **attrs)
    return list(zip(images.tolist(), scores.tolist(), boxes[:, 0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({}, [(0, 4, 2), (0, 2, 6), (1, 4, 6), (1, 2, 2)]),
        ({"max_candidates": 2}, [(0, 4, 2), (1, 4, 6)]),
        ({"max_proposals": 1, "min_size": 1.5}, [(0, 4, 2), (1, 3, 4)]),
        ({"min_size": 4.5}, []),
    ],
)
def test_the_limits_on_proposals(attrs, expected):
    assert propose(**attrs) == expected


def test_deltas_must_match_the_scores():
    with pytest.raises(BadDataError, match="deltas must have shape"):
        propose(deltas=(2, 4, 1, 4))
