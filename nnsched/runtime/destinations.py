"""The places that a caller can give as `out`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.devices.buffer import DeviceBuffer
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, Extents, Shape, are_compatible, format_shape, is_known, merge_shapes
from nnsched.runtime.arguments import Argument, by_position
from nnsched.runtime.buffers import padding_of
from nnsched.runtime.domains import Memory, Stored
from nnsched.runtime.execution import PendingOutput
from nnsched.runtime.regions import Region, imported, is_foreign, tensor_in
from nnsched.runtime.tensors import Named, TensorInfo


class Destination(ABC):
    """Where one output is wanted."""

    def __init__(self, info: TensorInfo, shape: Shape) -> None:
        self.subject, self.shape = f"out for {info.name!r}", shape

    @abstractmethod
    def room(self, shape: Extents) -> Slot | None:
        """For a result of a shape that is compatible with its own; None if that is too large."""


class _InArray(Destination):
    def __init__(self, info: TensorInfo, array: object) -> None:
        super().__init__(info, getattr(array, "shape", None))
        if not isinstance(array, np.ndarray) or array.dtype != info.dtype:
            found = getattr(array, "dtype", type(array).__name__)
            raise BadDataError(f"{self.subject} must be an array of {info.dtype}, not {found}")
        require(array.flags.carray, f"{self.subject} must be writable, aligned and C-contiguous")
        self.memory = array

    def room(self, shape: Extents) -> Slot:
        return Slot(self.memory, padding_of(self.memory) or 0)


class _InBytes(Destination):
    def __init__(self, info: TensorInfo, memory: Array, shape: Shape) -> None:
        super().__init__(info, shape)
        self.memory, self._dtype = memory, info.dtype
        require(memory.flags.writeable, f"{self.subject} must be writable")
        if is_known(shape) and self.room(shape) is None:
            raise BadDataError(f"{self.subject} of shape {list(shape)} does not fit in {len(memory)} bytes")

    def room(self, shape: Extents) -> Slot | None:
        if (tensor := tensor_in(self.memory, self._dtype, shape)) is None:
            return None
        return Slot(tensor.view(np.ndarray), len(self.memory) - tensor.nbytes)


class InMemory(Destination):
    def __init__(self, info: TensorInfo, memory: Memory, shape: Shape, given: object) -> None:
        memory.require_role(info, shape)
        super().__init__(info, merge_shapes(shape, memory._type.shape))
        self.memory, self.given = memory, given

    def room(self, shape: Extents) -> Slot:
        return self.memory._room(shape)


def destinations_of(
    out: object, infos: Named[TensorInfo], inputs: Sequence[Argument]
) -> dict[int, Destination]:
    """By the output's position."""
    if isinstance(out, Mapping):
        given = by_position(out, infos.names, "output")
    else:
        each = [out] if isinstance(out, np.ndarray | Region | Memory) or is_foreign(out) else out
        if not isinstance(each, Sequence) or len(each) != len(infos):
            names = list(infos.names)
            raise BadDataError(f"out must be a dict by name, or an array or None for each of {names}")
        given = dict(enumerate(each))
    found, others = {}, list(map(_memory_of, inputs))
    for at, value in given.items():
        if value is not None:
            found[at] = destination = _destination(infos[at], value)
            if any(_overlap(destination.memory, other) for other in others):
                subject = destination.subject
                raise BadDataError(
                    f"{subject} overlaps an input or another output; give it memory of its own"
                )
            others.append(destination.memory)
    return dict(found)


def _destination(info: TensorInfo, given: object) -> _InArray | _InBytes | InMemory:
    if isinstance(given, Region):
        if isinstance(given.memory, Memory):
            return InMemory(info, given.memory, given.shape, given.memory)
        return _InBytes(info, given.memory, given.shape)
    value = imported(given, info) if is_foreign(given) else given
    return InMemory(info, value, None, given) if isinstance(value, Memory) else _InArray(info, value)


def _memory_of(argument: Argument) -> object:
    if isinstance(argument, PendingOutput):
        return argument.slot.buffer or argument.slot.array
    return argument.memory if isinstance(argument, Stored) else argument


def _overlap(first: object, second: object) -> bool:
    if first is second:
        return True
    first, second = (
        (each._slot.buffer or each._slot.array) if isinstance(each, Memory) else each
        for each in (first, second)
    )
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    if isinstance(first, DeviceBuffer) and isinstance(second, DeviceBuffer):
        return first.device is second.device and first.overlaps(second)
    return False


def check_shapes(destinations: Mapping[int, Destination], shapes: Sequence[Shape]) -> None:
    for at, each in destinations.items():
        if not are_compatible(each.shape, shapes[at]):
            wanted, given = format_shape(shapes[at]), format_shape(each.shape)
            raise BadDataError(f"{each.subject} must have shape {wanted}, not {given}")
