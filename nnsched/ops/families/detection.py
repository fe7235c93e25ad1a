"""The last stage of a single-shot detector: boxes from anchors, and then the best of them."""

import math
from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3
from nnsched.graph.types import Array, Extents
from nnsched.ops.boxes import as_float32, best_of_classes, ranked, suppress
from nnsched.ops.numeric import F16, F32, I32
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types

_INPUTS = "scores deltas anchors"
_SCALES = ("scale_y", "scale_x", "scale_h", "scale_w")
_NNAPI_ATTRS = {
    **dict.fromkeys(_SCALES, Attr(Param.FLOAT)),
    "regular_nms": Attr(Param.BOOL, False),
    "max_detections": Attr(Param.INT),
    "max_classes_per_detection": Attr(Param.INT, 1),
    "max_detections_per_class": Attr(Param.INT, 100),
    "score_threshold": Attr(Param.FLOAT),
    "iou_threshold": Attr(Param.FLOAT),
    "background_in_labels": Attr(Param.BOOL, False),
}


@dataclass(frozen=True, slots=True)
class Detection:
    """A checked call. Its thresholds are float32 values, to be compared with >= and >."""

    batch: int
    anchors: int
    first_class: int
    """The column of scores at which the classes start."""
    classes: int
    first_label: int
    scales: tuple[float, ...]
    """What divides each of a box's deltas: y, x, height and width."""
    least_score: float
    """The lowest score that makes a candidate."""
    most_overlap: float
    """The highest intersection over union with a chosen box that a candidate survives."""
    max_detections: int
    per_class: int | None
    """The most boxes of each class, if classes are suppressed apart. If None, anchors are, by best class."""
    labels: int
    """The classes reported for each box, best first, in a row each."""
    rows_per_box: int
    count_per_box: int
    """What each box adds to the last output."""
    rows: int
    """In each output, for each image. Those left over are zero."""


def detection_of(call: Call) -> Detection:
    operands, regular, litert = Operands(call, _INPUTS), call["regular_nms"], call["litert_rules"]
    batch, anchors, columns = call.shape()
    operands.shaped("deltas", batch, anchors, max(4, call.shape(1)[2]))
    operands.shaped("anchors", anchors, 4)
    first_class = int(call["has_background"])
    classes = columns - first_class
    require(anchors > 0 and classes > 0, f"scores of {call.input()} leave no anchor or no class")
    widest = 1 if regular and not litert else call["max_classes_per_detection"]
    limit = "max_detections_per_class" if regular else "max_classes_per_detection"
    for name in (*_SCALES, "max_detections", limit, *(["max_classes_per_detection"] if litert else [])):
        require(call[name] > 0, f"{name} must be positive, not {call[name]}")
    for name in ("iou_threshold", *([] if litert else ["score_threshold"])):
        require(call[name] >= 0, f"{name} must not be negative, but is {call[name]}")
    labels = 1 if regular else min(widest, classes)
    return Detection(
        batch=batch,
        anchors=anchors,
        first_class=first_class,
        classes=classes,
        first_label=int(call["background_in_labels"]),
        scales=tuple(call[name] for name in _SCALES),
        least_score=_nudged(call["score_threshold"], None if litert else math.inf),
        most_overlap=_nudged(call["iou_threshold"], None if litert else -math.inf),
        max_detections=call["max_detections"],
        per_class=min(call["max_detections_per_class"], call["max_detections"]) if regular else None,
        labels=labels,
        rows_per_box=widest if litert and not regular else labels,
        count_per_box=1 if litert else labels,
        rows=call["max_detections"] * widest,
    )


def _nudged(threshold: float, towards: float | None) -> float:
    """Moving a threshold to the next float32 changes the side on which the threshold itself falls."""
    with np.errstate(all="ignore"):
        value = np.float32(threshold)
        return float(value if towards is None else np.nextafter(value, np.float32(towards)))


def _shapes(call: Call) -> list[Extents]:
    job = detection_of(call)
    return [(job.batch, job.rows), (job.batch, job.rows, 4), (job.batch, job.rows), (job.batch,)]


def _decode(job: Detection, deltas: Array, anchors: Array) -> Array:
    deltas = deltas[:, :4] / np.array(job.scales, np.float64)
    centres = (deltas[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (np.exp(deltas[:, 2:]) * anchors[:, 2:] / 2).astype(np.float32)
    return np.hstack([centres - halves, centres + halves])


def _choose(job: Detection, boxes: Array, scores: Array) -> tuple[Array, Array]:
    """The anchors that are detections, and a row of classes for each."""

    def survivors(column: Array, limit: int) -> tuple[Array, Array]:
        candidates = np.flatnonzero(column >= job.least_score)
        return suppress(boxes, column, candidates, limit, lambda same, iou: (same, iou <= job.most_overlap))

    if job.per_class is None:
        chosen, _ = survivors(scores.max(axis=1), job.max_detections)
        return chosen, ranked(scores[chosen])[:, : job.labels]
    found = [survivors(column, job.per_class) for column in scores.T]
    chosen, classes, _ = best_of_classes(found, job.max_detections)
    return chosen, classes[:, None]


def _detect(call: Call, *inputs: Array) -> list[Array]:
    job = detection_of(call)
    all_scores, deltas, anchors = (as_float32(array, call.input(at)) for at, array in enumerate(inputs))
    best_scores, best_boxes, labels, counts = (np.zeros(type_.extents, type_.dtype) for type_ in call.outputs)
    for image, scores in enumerate(all_scores[..., job.first_class :]):
        boxes = _decode(job, deltas[image], anchors)
        chosen, classes = _choose(job, boxes, scores)
        rows = np.arange(len(chosen))[:, None] * job.rows_per_box + np.arange(job.labels)
        best_scores[image, rows] = scores[chosen[:, None], classes]
        best_boxes[image, rows] = boxes[chosen, None]
        labels[image, rows] = classes + job.first_label
        counts[image] = len(chosen) * job.count_per_box
    return [best_scores, best_boxes, labels, counts]


SIGNATURES = (
    Signature(
        name="DETECTION_POSTPROCESSING",
        inputs=_INPUTS,
        ranks={"scores": 3, "deltas": 3, "anchors": 2},
        attrs={
            **_NNAPI_ATTRS,
            # Whether the first column of scores is the background, and so skipped.
            "has_background": Attr(Param.BOOL, True),
            # As TFLite_Detection_PostProcess: a score or an overlap at its threshold is kept, the count
            # is of boxes rather than rows, and max_classes_per_detection always sizes the outputs.
            "litert_rules": Attr(Param.BOOL, False),
        },
        outputs=(4,),
        types=[Types((kind,), (kind, kind, I32), L3) for kind in (F32, F16)],
        forms=[Form(" ".join([_INPUTS, *_NNAPI_ATTRS]), L3)],
        shapes=_shapes,
        reference=_detect,
    ),
)
