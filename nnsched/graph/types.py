"""Tensor types: what the elements are, how many there are, and what their integers stand for."""

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Extents = tuple[int, ...]
Shape = tuple[int | None, ...] | None
"""None stands for an unknown extent, or an unknown rank. Zero is a real extent."""

_NONE = type(None)


class Kind(Enum):
    """An element type. The quantised ones are NNAPI's, under shorter names."""

    FLOAT32 = "float32", np.float32
    FLOAT16 = "float16", np.float16
    INT32 = "int32", np.int32
    BOOL = "bool", np.bool_
    QUINT8 = "quint8", np.uint8  # TENSOR_QUANT8_ASYMM
    QINT8 = "qint8", np.int8  # TENSOR_QUANT8_ASYMM_SIGNED
    QSYMM8 = "qsymm8", np.int8  # TENSOR_QUANT8_SYMM
    QCHANNEL8 = "qchannel8", np.int8  # TENSOR_QUANT8_SYMM_PER_CHANNEL
    QSYMM16 = "qsymm16", np.int16  # TENSOR_QUANT16_SYMM
    QUINT16 = "quint16", np.uint16  # TENSOR_QUANT16_ASYMM
    # NNAPI has no tensors of the rest.
    FLOAT64 = "float64", np.float64
    INT64 = "int64", np.int64
    INT16 = "int16", np.int16
    INT8 = "int8", np.int8
    UINT32 = "uint32", np.uint32
    UINT16 = "uint16", np.uint16
    UINT8 = "uint8", np.uint8

    def __init__(self, label: str, scalar: type) -> None:
        self.label = label
        self.dtype: np.dtype[Any] = np.dtype(scalar)
        self.is_quantized = label.startswith("q")
        self.is_float = label.startswith("float")

    def __str__(self) -> str:
        return self.label


NNAPI_KINDS = frozenset(
    {Kind.FLOAT32, Kind.FLOAT16, Kind.INT32, Kind.BOOL, *(kind for kind in Kind if kind.is_quantized)}
)


@dataclass(frozen=True, slots=True)
class ChannelScales:
    """One scale for each index along `axis`."""

    axis: int
    scales: tuple[float, ...]


class Rounding(Enum):
    """How a real number becomes a count of steps. The choices differ by one step, at or next to a tie."""

    NNAPI = "halves go away from zero"
    ONNX = "halves of the float32 quotient by the scale go to the even step"
    LITERT = "halves of the float32 product with the scale's reciprocal go to the even step"


@dataclass(frozen=True, slots=True)
class TensorType:
    """A stored integer q stands for `scale * (q - zero_point)`. A scale of 0 means no quantisation."""

    kind: Kind
    shape: Shape
    scale: float = 0.0
    zero_point: int = 0
    channels: ChannelScales | None = None
    rounding: Rounding = field(default=Rounding.NNAPI, compare=False, repr=False)
    """It concerns only the tensor's writer. A driver may ignore it, since NNAPI allows an error of a step."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kind.dtype

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_static(self) -> bool:
        return is_known(self.shape)

    @property
    def extents(self) -> Extents:
        """The shape of a type that is static."""
        assert is_known(self.shape)
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def nbytes(self) -> int:
        return self.size * self.kind.dtype.itemsize

    @property
    def quantization(self) -> tuple[float, int, ChannelScales | None]:
        return self.scale, self.zero_point, self.channels

    def with_shape(self, shape: Shape) -> "TensorType":
        return TensorType(self.kind, shape, self.scale, self.zero_point, self.channels, self.rounding)

    def __str__(self) -> str:
        return f"{self.kind}{format_shape(self.shape)}"


def is_known(shape: Shape) -> TypeGuard[Extents]:
    return shape is not None and _NONE not in map(type, shape)  # A `Size` is slow to compare.


def are_compatible(first: Shape, second: Shape) -> bool:
    """Whether one tensor could have both shapes."""
    if first is None or second is None:
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def merge_shapes(first: Shape, second: Shape) -> Shape:
    """All that two compatible shapes tell between them."""
    if first is None or second is None:
        return second if first is None else first
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def format_shape(shape: Shape) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"
