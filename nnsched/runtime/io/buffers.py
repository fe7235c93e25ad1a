"""Memory that the runtime allocates: results, pools that are used again, and buffers for callers."""

import logging
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.core.errors import require
from nnsched.devices.capabilities import Capability
from nnsched.devices.interface import DeviceBuffer, Slot
from nnsched.graph.types import Array
from nnsched.memory.pages import address_of
from nnsched.memory.pools import MutablePoolBuilder, array_at
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.shared import SharedMemory
from nnsched.plan.layout import Room, room_for
from nnsched.plan.plan import Plan
from nnsched.runtime.io.tensors import Named, TensorInfo

_log = logging.getLogger("nnsched")

_IDLE_POOLS = 16


class Borrowed(Slot):
    """Memory of the caller's, which only a device that stops promptly is lent."""

    __slots__ = ()


class Unpadded(Slot):
    """Another slot's array, whenever that arrives, without its padding."""

    __slots__ = ("_slot",)

    def __init__(self, slot: Slot) -> None:
        self._slot, self.padding = slot, 0

    @property
    def array(self) -> Array | None:
        return self._slot.array

    @array.setter
    def array(self, array: Array | None) -> None:
        self._slot.array = array

    @property
    def buffer(self) -> DeviceBuffer | None:  # type: ignore[override]
        return self._slot.buffer


class Following(Borrowed):
    """An output of an earlier run. It belongs to that run's caller, so it is only borrowed."""

    __slots__ = ("_slot",)

    def __init__(self, slot: Slot) -> None:
        self._slot, self.padding = slot, slot.padding

    @property
    def array(self) -> Array | None:  # type: ignore[override]
        return self._slot.array

    @property
    def buffer(self) -> DeviceBuffer | None:  # type: ignore[override]
        return self._slot.buffer


class Buffer(np.ndarray[Any, np.dtype[Any]]):
    """An array that `Net.allocate` placed in shared memory. Views and copies of it are ordinary arrays."""

    offset: int | None = None
    """Where it starts in its pool."""
    capacity: int | None = None
    """Its bytes, with the padding that devices may use."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array is self:
            return self
        return array[()] if return_scalar else array.view(np.ndarray)


@dataclass(frozen=True, slots=True)
class Buffers:
    """All of a net's inputs and outputs, in one pool."""

    inputs: Named[Buffer]
    outputs: Named[Buffer]
    memory: SharedMemory


def allocate(inputs: Named[TensorInfo], outputs: Named[TensorInfo]) -> Buffers:
    pool = MutablePoolBuilder()
    for info in (*inputs, *outputs):
        require(info.type.is_static, f"{info} has no known size; compile with shapes= that fix it")
    places = [(info, pool.append(info.type.nbytes or 1, info.preference)) for info in (*inputs, *outputs)]
    memory, buffers = pool.finish(), []
    for info, location in places:
        buffers.append(array_at(memory, location, info.dtype, info.type.extents).view(Buffer))
        buffers[-1].offset, buffers[-1].capacity = location.offset, location.length + location.extra
    return Buffers(inputs.like(buffers[: len(inputs)]), outputs.like(buffers[len(inputs) :]), memory)


def padding_of(array: Array) -> int | None:
    """The bytes that may be used after one of our buffers; None for any other array."""
    return array.capacity - array.nbytes if isinstance(array, Buffer) and array.capacity else None


def reserve(slot: Slot, room: Room) -> None:
    raw = np.empty(room.length + room.extra + room.alignment, np.uint8)
    slot.array = np.ndarray(room.shape, room.dtype, raw, -address_of(raw) % room.alignment)
    slot.padding = room.extra


def copy_of(array: Array, preference: MemoryPreference) -> Slot:
    reserve(slot := Slot(), room_for(array.dtype, array.shape, preference))
    slot.fill(array)
    return slot


class Pools:
    """Keeps the pools of runs that succeeded for later ones.

    A run that fails gives nothing back, since a device that hangs may still write there. Pools are
    private memory: shared memory would cost each queued run two file descriptors.
    """

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._lock = threading.Lock()
        self._idle: deque[Array] = deque(maxlen=_IDLE_POOLS)

    def take(self, size: int) -> Array:
        with self._lock:
            for at, pool in enumerate(self._idle):
                if len(pool) == size:
                    del self._idle[at]
                    return pool
        raw = np.empty(size + self._alignment, np.uint8)
        return raw[-address_of(raw) % self._alignment :][:size]

    def give_back(self, pools: Sequence[Array]) -> None:
        with self._lock:
            self._idle.extendleft(pools)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()


def pre_import(plan: Plan, inputs: Iterable[Array], outputs: Iterable[Array]) -> None:
    """Shows buffers to the devices with PRE_IMPORT_IO_TENSORS. One that fails to be imported still works."""
    graph = plan.main.graph
    # The graph's last inputs and outputs may be state, which has no buffers.
    for index, buffer in (
        *zip(graph.inputs, inputs, strict=False),
        *zip(graph.outputs, outputs, strict=False),
    ):
        for device in dict.fromkeys(
            plan.steps[role.step].device for role in plan.main.boundaries[index].roles
        ):
            if Capability.PRE_IMPORT_IO_TENSORS in device.capabilities:
                try:
                    device.import_buffer(buffer)
                except Exception:
                    _log.exception("device %s failed to import %s", device.name, graph.describe(index))
