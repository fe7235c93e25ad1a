"""The custom operators that published models commonly use."""

import struct
from collections.abc import Callable, Mapping

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.tflite import landmarks
from nnsched.model.tflite.node import Node
from nnsched.model.tflite.tensors import open_axes

_TRANSPOSE_OPTIONS = struct.Struct("<3i")
_DETECTION_OPTIONS = {
    "y_scale": ("scale_y", float),
    "x_scale": ("scale_x", float),
    "h_scale": ("scale_h", float),
    "w_scale": ("scale_w", float),
    "use_regular_nms": ("regular_nms", bool),
    "max_detections": ("max_detections", int),
    "max_classes_per_detection": ("max_classes_per_detection", int),
    "detections_per_class": ("max_detections_per_class", int),
    "nms_score_threshold": ("score_threshold", float),
    "nms_iou_threshold": ("iou_threshold", float),
    "num_classes": ("classes", int),
}


def _detection_postprocess(node: Node) -> None:
    options = node.custom_options({key: type_ for key, (_, type_) in _DETECTION_OPTIONS.items()})
    attrs, scope = {_DETECTION_OPTIONS[key][0]: value for key, value in sorted(options.items())}, node.scope
    deltas, scores, anchors = (node.as_float(node.input(slot)) for slot in range(3))
    classes, columns = attrs.pop("classes", 0), node.stored(1).shape[2:]
    fits = columns in ((), (classes,), (classes + 1,))
    require(fits, f"scores of {list(node.stored(1).shape)} do not fit {classes} classes")
    # The operator gives floats whatever types the file declares, and these are the model's outputs.
    positions, floats = node.output_positions(4), TensorType(Kind.FLOAT32, None)
    boxes, labels, best, count = outputs = [
        scope.add(floats, scope.subgraph.tensors[at].name) for at in positions
    ]
    for position, index in zip(positions, outputs, strict=True):
        scope.bind(position, index)
    integers = [scope.add(TensorType(Kind.INT32, None)) for _ in range(2)]
    attrs |= {"has_background": columns != (classes,), "litert_rules": True}
    node.emit("DETECTION_POSTPROCESSING", [scores, deltas, anchors], [best, boxes, *integers], attrs)
    for source, output in zip(integers, (labels, count), strict=True):
        node.emit("CAST", [source], [output], {})


def _transposed_convolution(node: Node) -> None:
    """MediaPipe's. Its options are a C struct, whose padding schemes are numbered like NNAPI's."""
    data = node.operator.custom_options
    require(len(data) >= _TRANSPOSE_OPTIONS.size, "its options are damaged")
    padding, stride_w, stride_h = _TRANSPOSE_OPTIONS.unpack_from(data)
    output = node.scope.subgraph.tensors[node.output_positions(1)[0]]
    node.finish(
        "TRANSPOSE_CONV_2D",
        [node.input(0), node.input(1), node.optional(2)],
        padding=padding,
        stride_w=stride_w,
        stride_h=stride_h,
        output_shape=output.shape if len(output.shape) == 4 and open_axes(output) <= {0} else None,
    )


CUSTOM: Mapping[str, Callable[[Node], None]] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "Landmarks2TransformMatrix": landmarks.convert_landmarks_to_matrix,
    "TFLite_Detection_PostProcess": _detection_postprocess,
    "TransformLandmarks": landmarks.convert_transform_landmarks,
    "TransformTensorBilinear": landmarks.convert_transform_tensor,
}
