"""The pools of shared memory in which runs travel to one driver."""

import itertools
import math
import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nnsched.devices.hosting.messages import Place
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, Extents
from nnsched.memory.pools import MutablePoolBuilder
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.shared import SharedMemory

_IDLE_POOLS = 16


@dataclass(frozen=True, slots=True)
class Pool:
    number: int
    bytes: Array


class Shelf:
    """Both sides keep a pool mapped between runs, so its descriptor travels once. It is thread-safe."""

    def __init__(self, forget: Callable[[int], object]) -> None:
        self._forget, self._numbers = forget, itertools.count()
        self._idle: deque[Pool] = deque()

    def take(self, size: int) -> tuple[Pool, list[int]]:
        """For a new pool, also a descriptor that is the caller's to close."""
        while pool := self._pop():
            if len(pool.bytes) >= size:
                return pool, []
            self._forget(pool.number)
        # Pages cost nothing until they are touched, and sizes that creep upwards then need few pools.
        with SharedMemory(max(1 << size.bit_length(), mmap.PAGESIZE)) as memory:
            return Pool(next(self._numbers), memory.view(0, memory.size)), [os.dup(memory.fileno())]

    def _pop(self) -> Pool | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, pool: Pool) -> None:
        if len(self._idle) < _IDLE_POOLS:
            self._idle.append(pool)
        else:
            self._forget(pool.number)

    def clear(self) -> None:
        self._idle.clear()


def lay_out(slots: Sequence[Slot], preference: MemoryPreference) -> tuple[int, Sequence[Place | None]]:
    """The size of a pool, and the place in it of each slot that has an array."""
    forms = [None if (array := slot.array) is None else (array.shape, array.dtype) for slot in slots]
    return _lay_out(tuple(forms), preference)


@lru_cache(maxsize=256)
def _lay_out(
    forms: tuple[tuple[Extents, np.dtype] | None, ...], preference: MemoryPreference
) -> tuple[int, Sequence[Place | None]]:
    pool = MutablePoolBuilder()

    def place(shape: Extents, dtype: np.dtype) -> Place:
        at = pool.append(math.prod(shape) * dtype.itemsize or 1, preference)
        return shape, dtype.str, at.offset, at.extra

    places = [form and place(*form) for form in forms]
    return pool.size, places
