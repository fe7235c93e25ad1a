import math

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.families.suppression import Kernel
from tests.ops.operands import plain_type, run_all
from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write

FLOAT, INT = plain_type(np.float32), plain_type(np.int32)
WHOLE, HALF, APART = [0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]


def limited(scores, boxes, batch_indices, **attrs):
    """Each row has one box for all of its classes. The background scores highest."""
    scores = np.insert(np.float32(scores), 0, 1, axis=1)
    boxes = np.tile(np.float32(boxes), scores.shape[1])
    attrs = {"score_threshold": 0.1, "iou_threshold": 0.5, "nms_score_threshold": 0.1, **attrs}
    inputs = scores, boxes, np.int32(batch_indices)
    return run_all("BOX_WITH_NMS_LIMIT", *inputs, to=[FLOAT, FLOAT, INT, INT], **attrs)


@pytest.mark.parametrize(
    ("kernel", "scores", "boxes"),
    [
        (Kernel.HARD, [0.9, 0.5], [WHOLE, APART]),
        (Kernel.LINEAR, [0.9, 0.5, 0.4], [WHOLE, APART, HALF]),
        (Kernel.GAUSSIAN, [0.9, 0.8 * math.exp(-0.25), 0.5], [WHOLE, HALF, APART]),
    ],
)
def test_kernels(kernel, scores, boxes):
    actual = limited([[0.8], [0.9], [0.5]], [HALF, WHOLE, APART], [0, 0, 0], kernel=kernel)
    np.testing.assert_allclose(actual[0], scores, rtol=1e-6)
    assert actual[1].tolist() == boxes


def test_each_image_has_its_own_limit_and_is_listed_by_class():
    scores = [[0.25, 0.875], [0.5, 0], [0, 0.75]]
    best, _, classes, images = limited(scores, [WHOLE, APART, WHOLE], [1, 1, 4], max_detections=2)
    assert (best.tolist(), classes.tolist(), images.tolist()) == ([0.5, 0.875, 0.75], [1, 2, 2], [1, 1, 4])


@pytest.mark.parametrize("count", [0, 2])
def test_nothing_may_be_left(count):
    outputs = limited(np.zeros((count, 2)), np.zeros((count, 4)), np.zeros(count))
    assert [each.shape for each in outputs] == [(0,), (0, 4), (0,), (0,)]


@pytest.mark.parametrize(
    ("box", "image", "attrs", "message"),
    [
        ([2, 0, 1, 1], 0, {}, "lower corner first"),
        (WHOLE, -1, {}, "batch index"),
        (WHOLE, 0, {"kernel": 3}, "no suppression kernel"),
        (WHOLE, 0, {"kernel": Kernel.GAUSSIAN, "sigma": 0}, "sigma"),
    ],
)
def test_bad_calls(box, image, attrs, message):
    with pytest.raises(BadDataError, match=message):
        limited([[0.5]], [box], [image], **attrs)


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize("sigma", [None, 0.0, 0.3])
def test_padded_suppression_agrees_with_litert(size, sigma):
    random = np.random.default_rng(size)
    arrays = [random.random((50, 4), np.float32), random.random(50, np.float32)]
    attrs = {"max_output_size": size, "iou_threshold": 0.4, "score_threshold": 0.2}
    attrs |= {} if sigma is None else {"sigma": sigma}
    name, types = ("V4", [INT, INT]) if sigma is None else ("V5", [INT, FLOAT, INT])
    inputs, outputs = [tensor(each.shape) for each in arrays], [tensor([], each.dtype) for each in types]
    only = operator(f"NON_MAX_SUPPRESSION_{name}", [*inputs, *map(constant, attrs.values())], outputs)
    expected = run_litert(write(subgraph(inputs, outputs, [only])), arrays)
    for ours, theirs in zip(
        run_all("NON_MAX_SUPPRESSION", *arrays, to=types, **attrs), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, strict=True)
