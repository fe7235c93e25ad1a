"""DLPack's capsules for tensors on a GPU, in both directions. Nothing here touches their elements."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Extents

CUDA = 2
"""DLPack's number for the kind of device."""
_LETTERS = {0: "i", 1: "u", 2: "f", 6: "b"}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def tensor_in(capsule: object) -> _Tensor:
    name = _name_of(capsule)
    return _Tensor.from_address(_pointer_in(capsule, name) + _TENSOR_OFFSETS[name])


@dataclass(frozen=True)
class Span:
    """A dense tensor at an address, and what keeps it there. `np.asarray` views it."""

    address: int
    dtype: np.dtype[Any]
    shape: Extents
    owner: object

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "data": (self.address, False), "typestr": self.dtype.str, "shape": self.shape}


def exported(span: Span, index: int, max_version: tuple[int, int] | None) -> object:
    """numpy makes the capsule, since its destructor must be native code. Only the device needs changing."""
    options: Any = {"max_version": max_version} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
    capsule = np.asarray(span).__dlpack__(**options)
    tensor_in(capsule).device[:] = CUDA, index
    return capsule


def imported(capsule: object) -> Span:
    """The capsule is kept unconsumed, so that dropping it releases the tensor."""
    tensor = tensor_in(capsule)
    is_plain = tensor.code in _LETTERS and tensor.lanes == 1 and tensor.bits in (8, 16, 32, 64)
    require(
        is_plain, f"no model takes the tensor's type, of DLPack code {tensor.code} and {tensor.bits} bits"
    )
    shape, dense = tuple(tensor.shape[: tensor.rank]), 1
    for axis in reversed(range(tensor.rank if tensor.strides and 0 not in shape else 0)):
        fits = shape[axis] == 1 or tensor.strides[axis] == dense
        require(fits, "a tensor on the GPU must be contiguous; pass tensor.contiguous()")
        dense *= shape[axis]
    return Span(
        tensor.data + tensor.offset, np.dtype(f"{_LETTERS[tensor.code]}{tensor.bits // 8}"), shape, capsule
    )
