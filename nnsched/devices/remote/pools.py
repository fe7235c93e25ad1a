"""The pools of shared memory in which runs travel to one driver."""

import itertools
import math
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, Extents
from nnsched.memory.pools import MutablePoolBuilder
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.shared import SharedMemory

_IDLE_POOLS = 16

_Form = tuple[Extents, np.dtype] | None


class Place(NamedTuple):
    shape: Extents
    dtype: str
    offset: int
    padding: int


@dataclass(frozen=True, slots=True, eq=False)
class Pool:
    number: int
    memory: Array
    purpose: tuple[Sequence[_Form], MemoryPreference]
    arrays: Sequence[Array | None]


class SharedMemoryPool:
    """Both sides keep a pool mapped and laid out between runs, so most runs need only name one.

    `send` takes a message for the driver and any descriptors. All methods are thread-safe.
    """

    def __init__(self, send: Callable[[object, Sequence[int]], object]) -> None:
        self._send, self._numbers = send, itertools.count()
        self._lock = threading.Lock()
        self._idle: list[Pool] = []

    def take(self, slots: Sequence[Slot], preference: MemoryPreference) -> Pool:
        """A pool with an array for each slot that has one."""
        forms = [None if (array := slot.array) is None else (array.shape, array.dtype) for slot in slots]
        with self._lock:
            for pool in reversed(self._idle):
                if pool.purpose == (forms, preference):
                    self._idle.remove(pool)
                    return pool
            spare = self._idle.pop(0) if len(self._idle) >= _IDLE_POOLS else None
        size, places = _lay_out(forms, preference)
        if spare and len(spare.memory) >= size:
            number, memory, descriptors = spare.number, spare.memory, []
        else:
            self._forget(spare)
            # Pages cost nothing until they are touched, and sizes that creep upwards then need few pools.
            with SharedMemory(max(1 << size.bit_length(), mmap.PAGESIZE)) as shared:
                number, memory = next(self._numbers), shared.view(0, shared.size)
                descriptors = [os.dup(shared.fileno())]
        self._send(("arrange", number, places), descriptors)
        return Pool(number, memory, (forms, preference), arrays_in(memory, places))

    def give_back(self, pool: Pool) -> None:
        with self._lock:
            self._idle.append(pool)
            surplus = self._idle.pop(0) if len(self._idle) > _IDLE_POOLS else None
        self._forget(surplus)

    def _forget(self, pool: Pool | None) -> None:
        if pool:
            self._send(("forget", pool.number), ())

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()


def arrays_in(memory: Array, places: Sequence[Place | None]) -> list[Array | None]:
    return [None if at is None else np.ndarray(at.shape, at.dtype, memory, at.offset) for at in places]


def _lay_out(forms: Sequence[_Form], preference: MemoryPreference) -> tuple[int, list[Place | None]]:
    pool = MutablePoolBuilder()

    def place(shape: Extents, dtype: np.dtype) -> Place:
        at = pool.append(math.prod(shape) * dtype.itemsize or 1, preference)
        return Place(shape, dtype.str, at.offset, at.extra)

    places = [None if form is None else place(*form) for form in forms]
    return pool.size, places
