"""Arguments that are not arrays: plain bytes, and other libraries' tensors."""

import math
from typing import Any

import numpy as np

from nnsched.core.errors import BadDataError, as_error, require
from nnsched.devices.interface import may_hold
from nnsched.graph.types import Array, Extents, Shape, are_compatible, format_shape, is_known, merge_shapes
from nnsched.runtime.io.buffers import Buffer
from nnsched.runtime.io.memory import Memory
from nnsched.runtime.io.tensors import TensorInfo, checked_shape

_HOST_KINDS = (1, 3)
"""DLPack's kDLCPU and kDLCUDAHost."""


class Region:
    """Bytes for an input or an output, which gives them their type. Every kind of run borrows them.

    What the tensor leaves over is padding. For an output `shape` may be incomplete, and the length is
    then a capacity. Given a `Memory`, it states the shape that the memory is to have.
    """

    __slots__ = ("memory", "shape")

    def __init__(self, buffer: Any, shape: Shape = None) -> None:
        self.shape = checked_shape(shape)
        self.memory = buffer if isinstance(buffer, Memory) else _bytes_of(buffer)

    def __repr__(self) -> str:
        extent = self.memory if isinstance(self.memory, Memory) else f"{len(self.memory)} bytes"
        return f"<Region of {extent} as {format_shape(self.shape)}>"


def _bytes_of(buffer: Any) -> Array:
    try:
        require(memoryview(buffer).c_contiguous, "it is not contiguous")
        require(not (isinstance(buffer, np.ndarray) and buffer.dtype.hasobject), "it holds Python objects")
        return np.frombuffer(buffer, np.uint8)
    except (BufferError, TypeError, ValueError) as failure:
        raise BadDataError(f"a region cannot be made of this {type(buffer).__name__}: {failure}") from None


def tensor_in(room: Array, dtype: np.dtype[Any], shape: Extents) -> Buffer | None:
    """A view of the first bytes, if there are enough."""
    if math.prod(shape) * dtype.itemsize > len(room):
        return None
    tensor = Buffer(shape, dtype, room)
    tensor.capacity = len(room)
    return tensor


def input_in(room: Array, shape: Shape, info: TensorInfo) -> Buffer:
    if not is_known(shape) and are_compatible(shape, info.shape):
        shape = merge_shapes(shape, info.shape)
    if not is_known(shape):
        raise BadDataError(f"the region for input {info} needs a whole shape, not {format_shape(shape)}")
    if (tensor := tensor_in(room, info.dtype, shape)) is None:
        raise BadDataError(f"input {info} of shape {list(shape)} does not fit in {len(room)} bytes")
    return tensor


def is_foreign(value: object) -> bool:
    return not isinstance(value, np.ndarray | Memory) and hasattr(value, "__dlpack_device__")


def imported(tensor: Any, info: TensorInfo) -> Array | Memory:
    """Another library's DLPack tensor, without a copy."""
    try:
        if tensor.__dlpack_device__()[0] in _HOST_KINDS:
            return np.from_dlpack(tensor)
        buffers = (device.adopt(tensor) for device in info.devices if may_hold(device))
        buffer = next((each for each in buffers if each is not None), None)
    except Exception as failure:
        raise BadDataError(f"the tensor for {info} cannot be shared: {as_error(failure)}") from failure
    if buffer is None:
        users = [device.name for device in info.devices]
        raise BadDataError(f"the tensor for {info} is on none of the devices {users}; move it to the host")
    require(buffer.dtype == info.dtype, f"the tensor for {info} cannot be of {buffer.dtype}")
    return Memory._around(buffer, info)
