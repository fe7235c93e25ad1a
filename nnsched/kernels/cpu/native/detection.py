"""Decodes a detector's boxes, and suppresses those that overlap a better one, whatever their class."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import float32_at, load, load_scalar, set_float32, set_int32, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import (
    F32,
    Value,
    across,
    at_least,
    at_most,
    constant,
    first_lane,
    intrinsic,
    lanes_below,
    select,
    splat,
)

CANDIDATE_BYTES = 32
"""Four corners, the score and the anchor's number."""


class Detect(NamedTuple):
    """For one image. The outputs are already zero."""

    scores: Address
    score_row: int
    classes: int
    deltas: Address
    delta_row: int
    anchors: Address
    anchor_count: int
    scales: Address
    least_score: float
    most_overlap: float
    max_detections: int
    first_label: int
    candidates: Address
    best_scores: Address
    best_boxes: Address
    labels: Address
    found: Address


def _floats(address: Value, count: int) -> list[Value]:
    return [load_scalar(address + 4 * at, "float32") for at in range(count)]


@staged
def _decode(p: Any, candidate: Value, anchor: Value, score: Value) -> None:
    deltas = [
        delta / scale
        for delta, scale in zip(
            _floats(p.deltas + anchor * p.delta_row, 4), _floats(p.scales, 4), strict=True
        )
    ]
    prior = _floats(p.anchors + 16 * anchor, 4)
    for axis in range(2):
        centre, half = (
            deltas[axis] * prior[axis + 2] + prior[axis],
            intrinsic("exp", deltas[axis + 2]) * prior[axis + 2] * 0.5,
        )
        store(candidate + 4 * axis, centre - half)
        store(candidate + 4 * (axis + 2), centre + half)
    store(candidate + 16, score)
    store(candidate + 24, anchor)


@staged
def _overlap(first: Value, second: Value) -> Value:
    a, b = _floats(first, 4), _floats(second, 4)
    height, width = (
        at_least(at_most(a[axis + 2], b[axis + 2]) - at_least(a[axis], b[axis]), 0.0) for axis in range(2)
    )
    shared, areas = height * width, [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return select(shared > 0, shared / (areas[0] + areas[1] - shared), 0.0)


@Kernel
def detect() -> Callable[[Detect], None]:
    lanes = target.current().lanes
    lowest = staged(lambda: splat(constant(-math.inf, F32)))
    higher = staged(
        lambda top, at, count: at_least(top, select(lanes_below(count), load(at, count=count), top))
    )
    highest = staged(lambda top: first_lane(across(top, at_least)))
    move = staged(lambda to, source, size: store(to, load(source, "uint8", size, CANDIDATE_BYTES), size))
    anchor_of = staged(lambda candidate: load_scalar(candidate + 24, "int64"))

    def run(p: Detect) -> None:
        end = p.candidates
        for anchor in range(p.anchor_count):
            top = lowest()
            for first in range(0, p.classes, lanes):
                top = higher(top, p.scores + anchor * p.score_row + 4 * first, p.classes - first)
            if highest(top) >= p.least_score:
                _decode(p, end, anchor, highest(top))
                end += CANDIDATE_BYTES
        found = 0
        while found < p.max_detections and end > p.candidates:
            best = p.candidates
            for each in range(p.candidates, end, CANDIDATE_BYTES):
                if float32_at(each, 4) > float32_at(best, 4):
                    best = each
            score, box, label = float32_at(best, 4), p.best_boxes + 16 * found, 0
            while (
                label < p.classes - 1 and float32_at(p.scores + anchor_of(best) * p.score_row, label) != score
            ):
                label += 1
            move(box, best, 16)
            set_float32(p.best_scores, found, score)
            set_int32(p.labels, found, label + p.first_label)
            found += 1
            kept = p.candidates
            for each in range(p.candidates, end, CANDIDATE_BYTES):
                if each != best and _overlap(box, each) <= p.most_overlap:
                    move(kept, each, CANDIDATE_BYTES)
                    kept += CANDIDATE_BYTES
            end = kept
        set_int32(p.found, 0, found)

    return run
