"""Lays tensors out one after another in a pool of shared memory, as Android's pool builders do."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.memory.preference import MINIMUM, MemoryPreference, round_up
from nnsched.memory.shared import SharedMemory

_LIMIT = 2**32 - 1
"""NNAPI's offsets and lengths have 32 bits."""


@dataclass(frozen=True, slots=True)
class Location:
    pool: int
    offset: int
    length: int
    """Without padding."""
    extra: int
    """The bytes of padding that follow."""


class MutablePoolBuilder:
    """Reserves room. Nothing is allocated until `finish`, which gives a new pool each time."""

    def __init__(self, pool: int = 0) -> None:
        self._pool = pool
        self._alignment = MINIMUM.alignment
        self.size = 0

    def append(self, length: int, preference: MemoryPreference = MINIMUM) -> Location:
        require(length > 0, f"a tensor in a pool needs a positive length, not {length}")
        offset, padded = round_up(self.size, preference.alignment), round_up(length, preference.padding)
        require(offset <= _LIMIT, f"offset {offset:,} is above a pool's limit of {_LIMIT:,}")
        require(padded <= _LIMIT, f"a padded length of {padded:,} is above a pool's limit of {_LIMIT:,}")
        self._alignment = max(self._alignment, preference.alignment)
        self.size = offset + padded
        return Location(self._pool, offset, length, padded - length)

    def finish(self) -> SharedMemory:
        """The pool, at an address that makes every location as aligned as its offset."""
        require(self.size, "a pool needs at least one tensor")
        return SharedMemory(self.size, self._alignment)


class ConstantPoolBuilder:
    """Gathers values at the minimum preference. They are borrowed until `finish` copies them."""

    def __init__(self, pool: int = 0) -> None:
        self._layout = MutablePoolBuilder(pool)
        self._values: list[tuple[Location, Array]] = []

    def append(self, value: Array) -> Location:
        require(not value.dtype.hasobject, "a pool holds numbers, not Python objects")
        location = self._layout.append(value.nbytes)
        self._values.append((location, value))
        return location

    def finish(self) -> SharedMemory:
        memory = self._layout.finish()
        for location, value in self._values:
            np.copyto(array_at(memory, location, value.dtype, value.shape), value)
        return memory


def array_at(memory: SharedMemory, location: Location, dtype: DTypeLike, shape: Extents) -> Array:
    """The tensor at a location, as a view of the pool."""
    needed = math.prod(shape) * np.dtype(dtype).itemsize
    require(needed <= location.length, f"a tensor of {needed} bytes does not fit in {location.length}")
    return memory.view(location.offset, needed).view(dtype).reshape(shape)
