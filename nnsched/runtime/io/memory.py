"""Memory that is made for given inputs and outputs and stays on their device, and copies to and from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from nnsched.core.errors import BadDataError, BadStateError, Error, ResultCode, as_error, require
from nnsched.devices.interface import Device, DeviceBuffer, Slot, may_hold
from nnsched.graph.types import Array, Extents, Shape, TensorType, are_compatible, format_shape, merge_shapes
from nnsched.memory.preference import fold, round_up
from nnsched.memory.shared import SharedMemory
from nnsched.runtime.io.buffers import Borrowed
from nnsched.runtime.io.tensors import TensorInfo, checked_shape


class Memory:
    """One tensor for the `roles` given, which are inputs and outputs of any nets. Making it blocks.

    It lies on the device that runs all of them, or else in shared memory. A run or a copy that writes it
    initialises it by succeeding, and uninitialises it by failing.
    """

    device: Device | None
    """The device that holds it, or None if it is in shared memory."""

    def __init__(self, *roles: TensorInfo, shape: Shape = None) -> None:
        self._roles, self._type = roles, described(roles, shape)
        self._initialized = False
        try:
            self._slot, self.device = _on_device(roles, self._type)
        except Error as error:
            if any(role.explicit for role in roles):
                raise error.within("devices were chosen, so shared memory is not used") from error.__cause__
            if not self._type.is_static:
                raise error.within("shared memory needs a known shape") from error.__cause__
            self._slot, self.device = _in_shared_memory(roles, self._type), None

    @classmethod
    def _around(cls, buffer: DeviceBuffer, role: TensorInfo) -> Self:
        """Wraps another library's tensor, which counts as initialised."""
        memory = cls.__new__(cls)
        memory._roles, memory._type = (role,), role.type.with_shape(buffer.shape)
        memory._slot, memory.device, memory._initialized = Slot(buffer=buffer), buffer.device, True
        return memory

    @property
    def initialized(self) -> bool:
        return self._initialized

    @property
    def shape(self) -> Shape:
        """The shape of what it holds, or while it is uninitialised the one that it was made for."""
        return self._slot.shape if self._initialized else self._type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype

    def require_role(self, role: TensorInfo, shape: Shape = None) -> None:
        """Raises unless it may be given for that input or output, as a tensor of that shape."""
        require(any(role is each for each in self._roles), f"the memory was not made with {role} as a role")
        if not are_compatible(shape, self._type.shape):
            raise BadDataError(f"a memory of {self._type} cannot have shape {format_shape(shape)}")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        """A view of shared memory, or a copy from the device."""
        if (slot := self._contents()).buffer is None:
            return np.array(slot.array, dtype, copy=copy)
        require(copy is not False, "memory on a device can be read only by copying")
        return np.asarray(slot.read(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._lent().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._lent().__dlpack_device__()

    def _lent(self) -> Any:
        slot = self._contents()
        return slot.array if slot.buffer is None else slot.buffer

    def _contents(self) -> Slot:
        if not self._initialized:
            raise BadStateError("the memory is uninitialised; write it by a run or by copy_memory() first")
        return self._slot

    def _room(self, shape: Extents) -> Slot:
        """Where to write a tensor of that shape. Only memory of unknown shape ever moves."""
        if shape == self._slot.shape:
            return self._slot
        assert self.device is not None
        return _allocated(self.device, self._type.with_shape(shape))

    def _write(self, array: Array) -> None:
        (slot := self._room(array.shape)).fill(array)
        self._slot = slot

    def __repr__(self) -> str:
        place = "shared memory" if self.device is None else self.device.name
        state = "" if self._initialized else ", uninitialised"
        return f"<Memory of {self._type.with_shape(self.shape)} in {place}{state}>"


@dataclass(frozen=True, slots=True)
class Stored:
    """A memory as an input. What it holds is valid only once the run's fences have signalled."""

    memory: Memory
    role: TensorInfo
    stated: Shape = None

    @property
    def is_fixed(self) -> bool:
        return self.memory._type.is_static

    @property
    def shape(self) -> Shape:
        return self.memory._slot.shape

    def slot(self) -> Slot:
        slot = self.memory._slot
        return Borrowed(slot.array, slot.padding, slot.buffer)

    def require_readable(self) -> None:
        if not self.memory.initialized:
            raise Error(f"the memory for input {self.role} is uninitialised")
        if not are_compatible(self.shape, self.stated):
            held, stated = format_shape(self.shape), format_shape(self.stated)
            raise Error(f"the memory for input {self.role} holds shape {held}, not {stated}")


def described(roles: Sequence[TensorInfo], shape: Shape = None) -> TensorType:
    """The type that serves all the roles."""
    valid = roles and all(isinstance(role, TensorInfo) for role in roles)
    require(valid, "a memory needs at least one role, such as net.inputs[0] or net.outputs[0]")
    require(len(set(map(id, roles))) == len(roles), "a role is given twice")
    first, shape = roles[0].type, checked_shape(shape)
    for role in roles:
        if (role.type.kind, role.type.quantization) != (first.kind, first.quantization):
            raise BadDataError(f"{role} and {roles[0]} differ in type or quantisation")
        require(are_compatible(shape, role.shape), f"{role} cannot have shape {format_shape(shape)}")
        shape = merge_shapes(shape, role.shape)
    return first.with_shape(shape)


def _on_device(roles: Sequence[TensorInfo], type_: TensorType) -> tuple[Slot, Device]:
    devices = {device for role in roles for device in role.devices}
    if len(devices) != 1:
        raise Error(f"the roles are used by {len(devices)} devices")
    (device,) = devices
    least = tuple(1 if extent is None else extent for extent in type_.shape or ())
    return _allocated(device, type_.with_shape(least)), device


def _allocated(device: Device, type_: TensorType) -> Slot:
    if not type_.size:
        return Slot(np.empty(type_.extents, type_.dtype))
    try:
        buffer = device.allocate(type_) if may_hold(device) else None
    except Exception as failure:
        raise as_error(failure).within(f"device {device.name} failed to allocate {type_}") from failure
    if not isinstance(buffer, DeviceBuffer):
        raise Error(f"device {device.name} has no memory of its own for {type_}")
    return Slot(buffer=buffer)


def _in_shared_memory(roles: Sequence[TensorInfo], type_: TensorType) -> Slot:
    preference = fold(role.preference for role in roles)
    size = round_up(type_.nbytes or 1, preference.padding)
    with SharedMemory(size, preference.alignment) as memory:
        return Slot(np.ndarray(type_.extents, type_.dtype, memory.view(0, size)), size - type_.nbytes)


Copyable = Memory | SharedMemory | Array


def copy_memory(source: Copyable, destination: Copyable) -> None:
    """Copies a tensor, and blocks meanwhile. Types and shapes must match, or for shared memory sizes."""
    for each in (source, destination):
        valid = isinstance(each, Memory | SharedMemory | np.ndarray)
        require(valid, f"it copies a Memory, a SharedMemory or an array, not {type(each).__name__}")
    try:
        require(not isinstance(source, Memory) or source.initialized, "the source is uninitialised")
        if isinstance(destination, Memory):
            _copy_to_memory(source, destination)
        else:
            _copy_to_host(source, destination)
    except Exception as failure:
        if isinstance(destination, Memory):
            destination._initialized = False
        raise as_error(failure).within("copy_memory") from failure.__cause__


def _copy_to_memory(source: Copyable, destination: Memory) -> None:
    type_ = destination._type
    if isinstance(source, SharedMemory):
        require(type_.is_static, f"plain bytes do not tell the shape of {type_}; copy from an array")
        require(source.size == type_.nbytes, f"{source.size} bytes are not a tensor of {type_}")
        array = source.view(0, source.size).view(type_.dtype).reshape(type_.extents)
    else:
        alike = not isinstance(source, Memory) or (
            (source._type.kind, source._type.quantization) == (type_.kind, type_.quantization)
        )
        if not (alike and source.dtype == type_.dtype and are_compatible(source.shape, type_.shape)):
            given = f"{source.dtype}{format_shape(source.shape)}"
            raise BadDataError(f"{given} and {type_} differ in type, quantisation or shape")
        array = np.asarray(source)
    destination._write(array)
    destination._initialized = True


def _copy_to_host(source: Copyable, destination: SharedMemory | Array) -> None:
    array, into = _on_host(source), _on_host(destination)
    if not into.flags.writeable:
        raise Error("the destination is read-only", ResultCode.UNMAPPABLE)
    if isinstance(source, SharedMemory) or isinstance(destination, SharedMemory):
        require(array.nbytes == into.nbytes, f"{array.nbytes} bytes do not make {into.nbytes}")
        require(not (array.dtype.hasobject or into.dtype.hasobject), "memory holds numbers, not objects")
        array = np.ascontiguousarray(array).reshape(-1).view(np.uint8).view(into.dtype).reshape(into.shape)
    if (array.dtype, array.shape) != (into.dtype, into.shape):
        raise BadDataError(f"{array.dtype}{list(array.shape)} and {into.dtype}{list(into.shape)} differ")
    into[...] = array


def _on_host(memory: Copyable) -> Array:
    return memory.view(0, memory.size) if isinstance(memory, SharedMemory) else np.asarray(memory)
