"""What detection operations share. A box is its lower corner and then its upper one, on the last axis."""

from collections.abc import Callable

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.core.levels import L3, L4
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.ops.numeric import F16, F32, QI8, QS16, QU8, QU16, real
from nnsched.ops.signature import Call, Types

Penalty = Callable[[Array, Array], tuple[Array, Array]]
"""From boxes' scores and their overlaps with the one just chosen: their new scores, and which stay."""


def box_types(row: Callable[[Kind, Kind], tuple[tuple[Kind, ...], tuple[Kind, ...]]]) -> list[Types]:
    """`row(data, coordinates)` gives the kinds of the inputs and outputs."""
    pairs = (F32, F32, L3), (F16, F16, L3), (QU8, QU16, L3), (QI8, QU16, L4)
    return [Types(*row(data, coordinates), level) for data, coordinates, level in pairs]


def check_coordinates(call: Call) -> None:
    for type_ in (*call.inputs, *call.outputs):
        if type_ and type_.kind in (QU16, QS16):
            eighths = (type_.scale, type_.zero_point) == (0.125, 0)
            require(eighths, "16-bit coordinates must have scale 0.125 and zero point 0")


def check_scores_and_coordinates(call: Call) -> None:
    """For operations whose first output is a choice of the scores in their first input."""
    check_coordinates(call)
    kept = call.output.quantization == call.input().quantization
    require(kept, "the scores must keep their scale and zero point")


def as_float32(stored: Array, type_: TensorType) -> Array:
    """Thresholds are float32, so a stored score that is meant to equal one must be rounded alike."""
    return real(stored, type_).astype(np.float32, copy=False)


def check_boxes(boxes: Array) -> None:
    flat = boxes.reshape(-1, 4)
    for index in np.flatnonzero(~(flat[:, :2] <= flat[:, 2:]).all(axis=1)):
        raise BadDataError(f"box {index} must have its lower corner first, but is {flat[index].tolist()}")


def check_batch_indices(indices: Array, batches: int) -> None:
    for index in indices[(indices < 0) | (indices >= batches)]:
        raise BadDataError(f"batch index {index} is out of range for {batches} images")


def ranked(scores: Array) -> Array:
    """Indices along the last axis from the best score down. Equal scores keep their order."""
    return np.argsort(-scores, kind="stable")


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, and 0 where neither has an area."""
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    shared = sides[:, 0] * sides[:, 1]
    return np.where(shared > 0, shared / (_area(box) + _area(others) - shared), 0)


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def suppress(
    boxes: Array, scores: Array, candidates: Array, limit: int | None, penalty: Penalty
) -> tuple[Array, Array]:
    """Non-maximum suppression: chooses the best candidate, penalises the rest, and repeats.

    Returns the indices chosen, and the score that each had then. Of equals, the earlier candidate wins.
    """
    chosen: list[int] = []
    final = []
    scores = scores[candidates]
    while len(candidates) and len(chosen) != limit:
        best = scores.argmax()
        chosen.append(candidates[best])
        final.append(scores[best])
        scores, stay = penalty(scores, overlaps(boxes[candidates[best]], boxes[candidates]))
        stay[best] = False
        candidates, scores = candidates[stay], scores[stay]
    return np.array(chosen, np.intp), np.array(final, np.float32)


def best_of_classes(found: list[tuple[Array, Array]], limit: int | None) -> tuple[Array, Array, Array]:
    """The indices, classes and scores of the best among what `suppress` found for each class."""
    indices, scores = (np.concatenate(parts) for parts in zip(*found, strict=True))
    classes = np.repeat(np.arange(len(found)), [len(chosen) for chosen, _ in found])
    best = ranked(scores)[:limit]
    return indices[best], classes[best], scores[best]
