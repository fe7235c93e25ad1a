"""The boxes of a two-stage detector: proposed from anchors, and then refined. Corners are (x, y)."""

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3
from nnsched.graph.types import Array, Shape
from nnsched.ops.boxes import (
    as_float32,
    box_types,
    check_batch_indices,
    check_boxes,
    check_coordinates,
    check_scores_and_coordinates,
    ranked,
    suppress,
)
from nnsched.ops.numeric import I32, QS16, store
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Form, Param, Signature
from nnsched.ops.windows import LAYOUT, layout_shape, nhwc_shape, to_nhwc

_TRANSFORM_INPUTS = "boxes deltas batch_indices image_sizes"
_PROPOSAL_INPUTS = "scores deltas anchors image_sizes"
_PROPOSAL_ATTRS = {
    "stride_h": Attr(Param.FLOAT),
    "stride_w": Attr(Param.FLOAT),
    "max_candidates": Attr(Param.INT, 0),
    "max_proposals": Attr(Param.INT, 0),
    "iou_threshold": Attr(Param.FLOAT),
    "min_size": Attr(Param.FLOAT, 0.0),
    **LAYOUT,
}


def _moved(boxes: Array, deltas: Array, image_sizes: Array) -> Array:
    """Boxes shifted and stretched by their deltas, and cut off at an image's (height, width)."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2 + deltas[..., :2] * sizes
    halves = np.exp(deltas[..., 2:]) * sizes / 2
    corners = np.concatenate([centres - halves, centres + halves], axis=-1)
    return np.asarray(np.clip(corners, 0, image_sizes[..., [1, 0, 1, 0]]))


def _transform_shapes(call: Call) -> list[Shape]:
    operands, (count, columns) = Operands(call, _TRANSFORM_INPUTS), call.shape(1)
    require(columns > 0 and columns % 4 == 0, f"deltas must have 4 columns for each class, not {columns}")
    operands.shaped("boxes", count, 4)
    operands.shaped("batch_indices", count)
    operands.shaped("image_sizes", call.shape(3)[0], 2)
    return [(count, columns)]


def _transform(call: Call, boxes: Array, deltas: Array, batch_indices: Array, image_sizes: Array) -> Array:
    boxes, image_sizes = as_float32(boxes, call.input(0)), as_float32(image_sizes, call.input(3))
    check_boxes(boxes)
    check_batch_indices(batch_indices, len(image_sizes))
    by_class = as_float32(deltas, call.input(1)).reshape(len(boxes), deltas.shape[1] // 4, 4)
    moved = _moved(boxes[:, None], by_class, image_sizes[batch_indices, None])
    return store(moved.reshape(deltas.shape), call.output)


def _proposal_shapes(call: Call) -> list[Shape]:
    operands, (batch, height, width, anchors) = Operands(call, _PROPOSAL_INPUTS), nhwc_shape(call)
    require(call.input().size > 0, "the scores must not be empty")
    operands.shaped("deltas", *layout_shape(call, (batch, height, width, anchors * 4)))
    operands.shaped("anchors", anchors, 4)
    operands.shaped("image_sizes", batch, 2)
    for name in ("stride_h", "stride_w"):
        require(call[name] > 0, f"{name} must be positive, not {call[name]}")
    return [(None,), (None, 4), (None,)]


def _propose(call: Call, *inputs: Array) -> list[Array]:
    all_scores, deltas, anchors, image_sizes = (
        as_float32(array, call.input(at)) for at, array in enumerate(inputs)
    )
    check_boxes(anchors)
    batch, height, width, _ = nhwc_shape(call)
    rows, columns = np.indices((height, width), np.float32)
    shifts = np.dstack([columns * call["stride_w"], rows * call["stride_h"]] * 2)
    placed = (shifts[:, :, None] + anchors).reshape(-1, 4)
    deltas = to_nhwc(call, deltas).reshape(batch, -1, 4)
    before, after = (call[name] if call[name] > 0 else None for name in ("max_candidates", "max_proposals"))
    images = []
    for image, scores in enumerate(to_nhwc(call, all_scores).reshape(batch, -1)):
        boxes = _moved(placed, deltas[image], image_sizes[image])
        large = (boxes[:, 2:] - boxes[:, :2] > call["min_size"]).all(axis=1)
        best = ranked(scores)[:before]
        chosen, final = suppress(
            boxes, scores, best[large[best]], after, lambda same, iou: (same, iou < call["iou_threshold"])
        )
        images.append((final, boxes[chosen], np.full(len(chosen), image)))
    joined = (np.concatenate(parts) for parts in zip(*images, strict=True))
    return [store(values, type_) for values, type_ in zip(joined, call.outputs, strict=True)]


SIGNATURES = (
    Signature(
        name="AXIS_ALIGNED_BBOX_TRANSFORM",
        inputs=_TRANSFORM_INPUTS,
        ranks={"boxes": 2, "deltas": 2, "batch_indices": 1, "image_sizes": 2},
        types=box_types(lambda data, box: ((box, data, I32, box), (box,))),
        forms=[Form(_TRANSFORM_INPUTS, L3)],
        check=check_coordinates,
        shapes=_transform_shapes,
        reference=_transform,
    ),
    Signature(
        name="GENERATE_PROPOSALS",
        inputs=_PROPOSAL_INPUTS,
        ranks={"scores": 4, "deltas": 4, "anchors": 2, "image_sizes": 2},
        attrs=_PROPOSAL_ATTRS,
        outputs=(3,),
        types=box_types(
            lambda data, box: ((data, data, QS16 if box.is_quantized else box, box), (data, box, I32))
        ),
        forms=[Form(" ".join([_PROPOSAL_INPUTS, *_PROPOSAL_ATTRS]), L3)],
        check=check_scores_and_coordinates,
        shapes=_proposal_shapes,
        reference=_propose,
    ),
)
