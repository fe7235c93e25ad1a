"""MediaPipe's operators that crop around landmarks and map results back, in their second versions.

They share 4 by 4 matrices, of which the first two rows take (x, y, 0, 1) in a crop to (x, y) in its image.
"""

from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.tflite.node import Node
from nnsched.model.tflite.tensors import open_axes
from nnsched.ops.families.warping import Beyond

_FLOAT, _BOOL = TensorType(Kind.FLOAT32, None), TensorType(Kind.BOOL, None)
_SIZE_OPTIONS = {"output_width": int, "output_height": int}
_CROP_OPTIONS = {
    **_SIZE_OPTIONS,
    **dict.fromkeys(("left_rotation_idx", "right_rotation_idx"), int),
    **dict.fromkeys(("scale_x", "scale_y", "target_rotation_radians"), float),
    "subset_idxs": tuple,
}


def _constant(node: Node, numbers: Any, kind: Kind = Kind.FLOAT32) -> int:
    value = np.array(numbers, kind.dtype)
    value.flags.writeable = False
    return node.scope.add(TensorType(kind, value.shape), value=value)


def _real(node: Node, kind: str, *inputs: int, **attrs: Any) -> int:
    return node.compute(kind, inputs, _FLOAT, **attrs)


def _block(node: Node, batch: int, rows: int, first: int, columns: int) -> int:
    """Some columns of the leading rows of each matrix. A count of -1 takes them all."""
    return _real(node, "SLICE", batch, begin=(0, 0, first), size=(-1, rows, columns))


def _mapped(node: Node, points: int, matrix: int) -> int:
    turned = _real(node, "BATCH_MATMUL", points, _block(node, matrix, 2, 0, 2), adj_y=True)
    return _real(node, "ADD", turned, _real(node, "RESHAPE", _block(node, matrix, 2, 3, 1), shape=(-1, 1, 2)))


def _matrix(node: Node) -> int:
    return _real(node, "RESHAPE", node.input(1), shape=(-1, 4, 4))


def _crop_size(options: dict[str, Any]) -> tuple[int, int]:
    width, height = (options.get(name, 0) for name in _SIZE_OPTIONS)
    require(0 < min(width, height) <= max(width, height) < 2**31, f"it cannot crop to {width} by {height}")
    return width, height


def convert_landmarks_to_matrix(node: Node) -> None:
    """The crop lies along the line between two landmarks, and is some multiple of the box around others."""
    options, shape = node.custom_options(_CROP_OPTIONS), node.stored(0).shape
    if len(shape) != 3 or shape[2] != 3:
        return node.skip(f"{node.name} on landmarks that are not [batch, count, 3]")
    size, points = _crop_size(options), _block(node, node.input(0), -1, 0, 2)
    margin = _constant(node, [options.get("scale_x", 0), options.get("scale_y", 0)])

    def landmarks(*indices: int) -> int:
        require(indices and all(0 <= each < shape[1] for each in indices), "it names no such landmarks")
        return _real(node, "GATHER", points, _constant(node, indices, Kind.INT32), axis=1)

    line = _real(
        node, "SUB", *(landmarks(options.get(f"{end}_rotation_idx", 0)) for end in ("right", "left"))
    )
    angle = _real(node, "ATAN2", _block(node, line, 1, 1, 1), _block(node, line, 1, 0, 1))
    angle = _real(node, "SUB", angle, _constant(node, options.get("target_rotation_radians", 0)))
    cosines = _real(node, "MUL", _real(node, "COS", angle), _constant(node, [[1, 0], [0, 1]]))
    sines = _real(node, "MUL", _real(node, "SIN", angle), _constant(node, [[0, -1], [1, 0]]))
    rotation = _real(node, "ADD", cosines, sines)

    upright = _real(node, "BATCH_MATMUL", landmarks(*options.get("subset_idxs", ())), rotation)
    low, high = (
        _real(node, kind, upright, axes=(1,), keep_dims=True) for kind in ("REDUCE_MIN", "REDUCE_MAX")
    )
    span = _real(node, "MUL", _real(node, "SUB", high, low), margin)
    corner = _real(node, "MUL", _real(node, "SUB", _real(node, "ADD", low, high), span), _constant(node, 0.5))

    linear = _real(node, "MUL", rotation, _real(node, "DIV", span, _constant(node, size)))
    shift = _real(node, "BATCH_MATMUL", rotation, corner, adj_y=True)
    rows = _real(
        node, "CONCATENATION", _real(node, "PAD", linear, paddings=((0, 0), (0, 0), (0, 1))), shift, axis=2
    )
    whole = _real(node, "PAD", rows, paddings=((0, 0), (0, 2), (0, 0)))
    return node.finish("ADD", [whole, _constant(node, np.diag([0, 0, 1, 1]))])


def convert_transform_landmarks(node: Node) -> None:
    """A third coordinate stays as it is."""
    node.custom_options({})
    shape, points = node.stored(0).shape, node.input(0)
    if len(shape) != 3 or shape[2] not in (2, 3):
        return node.skip(f"{node.name} on landmarks that are not [batch, count, 2 or 3]")
    depths = [_block(node, points, -1, 2, 1)] if shape[2] == 3 else []
    return node.finish(
        "CONCATENATION", [_mapped(node, _block(node, points, -1, 0, 2), _matrix(node)), *depths], axis=2
    )


def convert_transform_tensor(node: Node) -> None:
    """Blends pixels about the place of each output's centre. Past the outermost centres it gives zero."""
    (width, height), image = _crop_size(node.custom_options(_SIZE_OPTIONS)), node.stored(0)
    if len(image.shape) != 4 or open_axes(image) & {1, 2}:
        return node.skip(f"{node.name} on an image of unknown size")
    node.scope.conversion.charge(8 * width * height)
    centres = np.indices((height, width), np.float32)[::-1].reshape(1, 2, -1).mT + 0.5
    places = _real(
        node, "SUB", _mapped(node, _constant(node, centres.copy()), _matrix(node)), _constant(node, 0.5)
    )
    places, last = (
        _real(node, "RESHAPE", places, shape=(-1, height, width, 2)),
        np.subtract(image.shape[2:0:-1], 1),
    )

    slack = _real(node, "MINIMUM", places, _real(node, "SUB", _constant(node, last), places))
    slack = _real(node, "REDUCE_MIN", slack, axes=(3,), keep_dims=True)
    inside = node.compute("GREATER_EQUAL", [slack, _constant(node, 0)], _BOOL)
    grid = _real(
        node, "SUB", _real(node, "MUL", places, _constant(node, 2 / np.maximum(last, 1))), _constant(node, 1)
    )
    blended = _real(node, "GRID_SAMPLE", node.input(0), grid, beyond=Beyond.BORDER, align_corners=True)
    return node.finish("SELECT", [inside, blended, _constant(node, 0)])
