"""Fourier transforms, and the complex numbers that they give.

The graph has no complex type. A complex64 is kept as the int64 with the same bits, so operators that only
move elements need to know nothing of it.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.tflite.node import Node

COMPLEX = "COMPLEX64"
_MOVING = """
    CONCATENATION EXPAND_DIMS GATHER PACK RESHAPE REVERSE_V2 SHAPE SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE
    TRANSPOSE UNPACK
"""
_FLOAT = TensorType(Kind.FLOAT32, None)


def _require_types(node: Node, source: str, result: str) -> None:
    (position,) = node.output_positions(1)
    types = node.stored(0).type, node.scope.subgraph.tensors[position].type
    require(types == (source, result), f"it takes {source} to {result}, not {' to '.join(types)}")


def _rfft2d(node: Node) -> None:
    _require_types(node, "FLOAT32", COMPLEX)
    height, width = node.pair(1, "fft_length")
    signal = node.compute("EXPAND_DIMS", [node.input(0)], _FLOAT, axis=-1)
    rows = node.compute("DFT", [signal], _FLOAT, axis=-2, length=width, onesided=True)
    if height == 1:  # This is how converters write a transform along one axis.
        first = {"begin": (0, 0, 0, 0), "end": (0, 1, 0, 0), "strides": (1, 1, 1, 1)}
        spectrum = node.compute("STRIDED_SLICE", [rows], _FLOAT, **first, ellipsis_mask=1, end_mask=0b1100)
    else:
        spectrum = node.compute("DFT", [rows], _FLOAT, axis=-3, length=height)
    node.finish("BITCAST", [spectrum])


def _parts(node: Node) -> list[int]:
    _require_types(node, COMPLEX, "FLOAT32")
    parts = [node.scope.add(_FLOAT) for _ in range(2)]
    node.emit("UNPACK", [node.compute("BITCAST", [node.input(0)], _FLOAT)], parts, {"axis": -1})
    return parts


def _part(node: Node, at: int) -> None:
    node.finish("CAST", [_parts(node)[at]])


def _complex_abs(node: Node) -> None:
    """It squares only the ratio of the parts, since their own squares could overflow or vanish."""

    def apply(kind: str, *inputs: int) -> int:
        return node.compute(kind, inputs, _FLOAT)

    def number(value: float | np.floating) -> int:
        return node.scope.add(_FLOAT.with_shape(()), value=np.array(value, np.float32))

    sizes, limits = [apply("ABS", part) for part in _parts(node)], np.finfo(np.float32)
    larger, smaller = apply("MAXIMUM", *sizes), apply("MINIMUM", apply("MINIMUM", *sizes), number(limits.max))
    ratio = apply("DIV", smaller, apply("MAXIMUM", larger, number(limits.tiny)))
    node.finish("MUL", [larger, apply("SQRT", apply("ADD", apply("SQUARE", ratio), number(1)))])


CONVERTERS: Mapping[str, Callable[[Node], None]] = {
    "RFFT2D": _rfft2d,
    "COMPLEX_ABS": _complex_abs,
    "REAL": partial(_part, at=0),
    "IMAG": partial(_part, at=1),
}
TAKING_COMPLEX = frozenset((*CONVERTERS, *_MOVING.split()))
