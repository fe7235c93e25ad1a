"""Non-maximum suppression: of boxes that overlap, the best stays and the others fade or go."""

from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3
from nnsched.graph.types import Array, Shape
from nnsched.ops.boxes import (
    as_float32,
    best_of_classes,
    box_types,
    check_boxes,
    check_scores_and_coordinates,
    suppress,
)
from nnsched.ops.numeric import F32, I32, I64, store
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types


class Kernel(IntEnum):
    """How a score falls with the overlap."""

    HARD = 0
    LINEAR = 1
    GAUSSIAN = 2


_LIMIT_INPUTS = "scores boxes batch_indices"
_LIMIT_ATTRS = {
    "score_threshold": Attr(Param.FLOAT),
    "max_detections": Attr(Param.INT, -1),
    "kernel": Attr(Param.INT, Kernel.HARD),
    "iou_threshold": Attr(Param.FLOAT),
    "sigma": Attr(Param.FLOAT, 1.0),
    "nms_score_threshold": Attr(Param.FLOAT),
}


def _limit_shapes(call: Call) -> list[Shape]:
    operands, (count, classes) = Operands(call, _LIMIT_INPUTS), call.shape()
    require(classes > 1, "the scores need a column for the background and one for each class")
    operands.shaped("boxes", count, classes * 4)
    operands.shaped("batch_indices", count)
    require(call["kernel"] in set(Kernel), f"there is no suppression kernel {call['kernel']}")
    if call["kernel"] == Kernel.GAUSSIAN:
        require(call["sigma"] > 0, f"sigma must be positive, not {call['sigma']}")
    return [(None,), (None, 4), (None,), (None,)]


def _limit(call: Call, stored_scores: Array, stored_boxes: Array, batch_indices: Array) -> list[Array]:
    def penalty(scores: Array, iou: Array) -> tuple[Array, Array]:
        if call["kernel"] == Kernel.GAUSSIAN:
            scores = scores * np.exp(-iou * iou / call["sigma"])
        else:
            faded = scores * (1 - iou) if call["kernel"] == Kernel.LINEAR else 0
            scores = np.where(iou < call["iou_threshold"], scores, faded)
        return scores, scores >= call["nms_score_threshold"]

    stored_boxes = stored_boxes.reshape(*stored_scores.shape, 4)
    scores, boxes = as_float32(stored_scores, call.input(0)), as_float32(stored_boxes, call.input(1))
    check_boxes(boxes)
    require((batch_indices >= 0).all(), "a batch index must not be negative")
    if not len(scores):
        return [scores.reshape(0), boxes.reshape(0, 4), batch_indices, batch_indices]
    limit = None if call["max_detections"] < 0 else call["max_detections"]
    images = []
    for rows in np.split(np.arange(len(scores)), np.flatnonzero(np.diff(batch_indices)) + 1):
        found = [
            suppress(boxes[:, at], column, rows[column[rows] > call["score_threshold"]], limit, penalty)
            for at, column in enumerate(scores.T[1:], start=1)
        ]
        chosen, classes, final = best_of_classes(found, limit)
        by_class = np.argsort(classes, kind="stable")
        images.append((chosen[by_class], classes[by_class] + 1, final[by_class]))
    chosen, classes, final = (np.concatenate(parts) for parts in zip(*images, strict=True))
    return [store(final, call.output), stored_boxes[chosen, classes], classes, batch_indices[chosen]]


def _check_padded(call: Call) -> None:
    with_scores = len(call.outputs) == 3
    require((call.outputs[1].kind is F32) == with_scores, "it gives indices, optionally scores, and a count")


def _padded_shapes(call: Call) -> list[Shape]:
    Operands(call, "boxes scores").shaped("boxes", call.shape(1)[0], 4)
    for name in ("max_output_size", "sigma"):
        require(call[name] >= 0, f"{name} must not be negative, but is {call[name]}")
    return [*[(call["max_output_size"],)] * (len(call.outputs) - 1), ()]


def _padded(call: Call, corners: Array, scores: Array) -> list[Array]:
    """TensorFlow's: one class, boxes given by any two opposite corners, and outputs filled up with zeros."""

    def penalty(scores: Array, iou: Array) -> tuple[Array, Array]:
        if call["sigma"]:
            scores = scores * np.exp(-0.5 / call["sigma"] * iou * iou)
        return scores, (iou < call["iou_threshold"]) & (scores > call["score_threshold"])

    boxes = np.sort(corners.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    size = call["max_output_size"]
    found = suppress(boxes, scores, np.flatnonzero(scores > call["score_threshold"]), size, penalty)
    outputs = [np.zeros(size, type_.dtype) for type_ in call.outputs[:-1]]
    for output, values in zip(outputs, found, strict=False):
        output[: len(values)] = values
    return [*outputs, np.asarray(len(found[0]))]


def _by_class_shapes(call: Call) -> list[Shape]:
    batch, _, count = call.shape(1)
    Operands(call, "boxes scores").shaped("boxes", batch, count, 4)
    return [(None, 3)]


def _by_class(call: Call, corners: Array, scores: Array) -> Array:
    """ONNX's: each class of each image by itself, giving rows of image, class and box."""

    def penalty(scores: Array, iou: Array) -> tuple[Array, Array]:
        return scores, ~(iou > call["iou_threshold"])

    rows = [np.empty((0, 3), np.int64)]
    boxes = np.sort(corners.reshape(*corners.shape[:2], 2, 2), axis=2).reshape(corners.shape)
    for image, class_ in np.argwhere((scores > call["score_threshold"]).any(2)):
        own = scores[image, class_]
        candidates = np.flatnonzero(own > call["score_threshold"])
        chosen, _ = suppress(boxes[image], own, candidates, max(call["max_per_class"], 0), penalty)
        rows.append(np.column_stack(np.broadcast_arrays(image, class_, chosen)))
    return np.concatenate(rows)


SIGNATURES = (
    Signature(
        name="NON_MAX_SUPPRESSION_BY_CLASS",
        inputs="boxes scores",
        ranks={"boxes": 3, "scores": 3},
        attrs={
            "max_per_class": Attr(Param.INT, 0),
            "iou_threshold": Attr(Param.FLOAT, 0.0),
            "score_threshold": Attr(Param.FLOAT, -np.inf),
        },
        types=[Types((F32,), (I64,), None)],
        shapes=_by_class_shapes,
        reference=_by_class,
    ),
    Signature(
        name="BOX_WITH_NMS_LIMIT",
        inputs=_LIMIT_INPUTS,
        ranks={"scores": 2, "boxes": 2, "batch_indices": 1},
        attrs=_LIMIT_ATTRS,
        outputs=(4,),
        types=box_types(lambda data, box: ((data, box, I32), (data, box, I32))),
        forms=[Form(" ".join([_LIMIT_INPUTS, *_LIMIT_ATTRS]), L3)],
        check=check_scores_and_coordinates,
        shapes=_limit_shapes,
        reference=_limit,
    ),
    Signature(
        name="NON_MAX_SUPPRESSION",
        inputs="boxes scores",
        ranks={"boxes": 2, "scores": 1},
        attrs={
            "max_output_size": Attr(Param.INT),
            "iou_threshold": Attr(Param.FLOAT),
            "score_threshold": Attr(Param.FLOAT),
            "sigma": Attr(Param.FLOAT, 0.0),
        },
        outputs=(2, 3),
        types=[Types((F32,), (I32,), None), Types((F32,), (I32, F32, I32), None)],
        check=_check_padded,
        shapes=_padded_shapes,
        reference=_padded,
    ),
)
