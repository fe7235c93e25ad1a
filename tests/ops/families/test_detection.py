import numpy as np
import pytest
from flatbuffers import flexbuffers

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, plain_type, run_all
from tests.tflite_files import operator, run_litert, subgraph, tensor, write

NAME = "DETECTION_POSTPROCESSING"
TYPES = [plain_type(dtype) for dtype in (np.float32, np.float32, np.int32, np.int32)]
OPTIONS = {
    "scale_y": 10.0,
    "scale_x": 8.0,
    "scale_h": 5.0,
    "scale_w": 4.0,
    "max_detections": 12,
    "score_threshold": 0.5,
    "iou_threshold": 0.5,
}


def detect(*inputs, **attrs):
    return run_all(NAME, *inputs, to=TYPES, **OPTIONS | attrs)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("regular", "labels"), [(False, 1), (False, 2), (False, 6), (True, 1), (True, 2)])
def test_litert_rules_equal_litert(background, regular, labels):
    random = np.random.default_rng(labels)
    # Anchors tie, as after an 8-bit model. LiteRT defines no order for one anchor's equal classes.
    scores = np.float32([[random.permutation(17)[:4] / 16 for _ in range(60)]])
    deltas, anchors = (
        np.float32(random.normal(size=(1, 60, 6))),
        np.float32(random.uniform(0.3, 0.6, (60, 4))),
    )
    classes = 4 - background
    options = {f"{axis}_scale": OPTIONS[f"scale_{axis}"] for axis in "yxhw"} | {
        "max_detections": 12,
        "max_classes_per_detection": labels,
        "detections_per_class": 5,
        "use_regular_nms": regular,
        "nms_score_threshold": 0.5,
        "nms_iou_threshold": 0.5,
        "num_classes": classes,
    }
    inputs, outputs = (
        [tensor(each.shape) for each in (deltas, scores, anchors)],
        [tensor([]) for _ in range(4)],
    )
    only = operator("TFLite_Detection_PostProcess", inputs, outputs, bytes(flexbuffers.Dumps(options)))
    boxes, names, best, count = run_litert(
        write(subgraph(inputs, outputs, [only])), [deltas, scores, anchors]
    )
    attrs = {"regular_nms": regular, "max_classes_per_detection": labels, "max_detections_per_class": 5}
    *actual, actual_count = detect(
        scores, deltas, anchors, **attrs, has_background=background, litert_rules=True
    )
    assert actual_count == count > 5
    rows = np.arange(12 * labels)
    written = rows < 12 if regular else (rows // labels < count) & (rows % labels < classes)
    for ours, theirs in zip(actual, (best, boxes, names), strict=True):
        np.testing.assert_array_equal(ours[:, written], theirs[:, written])
        assert not ours[:, ~written].any()


def test_the_rules_differ_at_the_thresholds():
    anchors = [[0.0, 0, 2, 2], [0, 0, 2, 1], [9, 9, 1, 1]]  # The second is half of the first.
    inputs = [[[0, 0.9], [0, 0.8], [0, 0.5]]], 0 * ones(1, 3, 4), anchors
    assert detect(*inputs)[3] == 1
    assert detect(*inputs, litert_rules=True)[3] == 3
    assert level(NAME, *inputs, to=TYPES, **OPTIONS) == 3
    assert level(NAME, *inputs, to=TYPES, **OPTIONS, litert_rules=True) is None


def test_each_image_reports_its_best_classes():
    scores = [[[1, 0.625, 0.75]], [[1, 0.25, 0.25]]]
    attrs = {"max_detections": 1, "max_classes_per_detection": 3, "background_in_labels": True}
    best, boxes, labels, counts = detect(scores, 0 * ones(2, 1, 4), [[2.0, 3, 2, 4]], **attrs)
    assert best.tolist() == [[0.75, 0.625, 0], [0, 0, 0]]
    assert boxes[0].tolist() == [[1, 1, 3, 5], [1, 1, 3, 5], [0, 0, 0, 0]]
    assert (labels.tolist(), counts.tolist()) == ([[2, 1, 0], [0, 0, 0]], [2, 0])


@pytest.mark.parametrize(
    ("shapes", "attrs", "message"),
    [
        ([(1, 5, 1), (1, 5, 4), (5, 4)], {}, "no class"),
        ([(1, 5, 2), (1, 5, 3), (5, 4)], {}, "deltas must have shape"),
        ([(1, 5, 2), (1, 5, 4), (6, 4)], {}, "anchors must have shape"),
        ([(1, 5, 2), (1, 5, 4), (5, 4)], {"scale_h": 0}, "scale_h must be positive"),
        ([(1, 5, 2), (1, 5, 4), (5, 4)], {"iou_threshold": np.nan}, "iou_threshold"),
        ([(1, 5, 2), (1, 5, 4), (5, 4)], {"max_detections": 2**31 - 1}, "bytes"),
    ],
)
def test_bad_calls(shapes, attrs, message):
    with pytest.raises(BadDataError, match=message):
        detect(*(ones(*shape) for shape in shapes), **attrs)
