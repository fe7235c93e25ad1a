"""Where a partition's boundary tensors lie, for one set of shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from nnsched.graph.types import Extents, Shape, TensorType
from nnsched.memory.pools import Location, MutablePoolBuilder
from nnsched.memory.preference import MemoryPreference
from nnsched.plan.partition import Partition


@dataclass(frozen=True, slots=True)
class Room:
    """What an array with an allocation of its own takes."""

    dtype: np.dtype[Any]
    shape: Extents
    alignment: int
    length: int
    extra: int
    """The bytes of padding that follow."""


@lru_cache(64)
def room_for(dtype: np.dtype[Any], shape: Extents, preference: MemoryPreference) -> Room:
    length = math.prod(shape) * dtype.itemsize
    return Room(dtype, shape, preference.alignment, length, -length % preference.padding)


@dataclass(frozen=True, slots=True)
class Layout:
    types: Mapping[int, TensorType]
    """Of each boundary tensor."""
    outputs: tuple[Room | None, ...]
    """None for one whose size only its writer will know."""
    output_shapes: tuple[Shape, ...]
    temporaries: Mapping[int, Location]
    """Those that are in the pool. One whose size is zero or unknown is allocated on its own."""
    pool_size: int


def lay_out(partition: Partition, types: Mapping[int, TensorType] | None = None) -> Layout:
    """Temporaries follow one another in step order and never overlap, so steps may run in any order.

    `types` are those of the boundary tensors in one run, and by default the stored ones.
    """
    types = types or {index: partition.graph.tensors[index].type for index in partition.boundaries}
    results, pool = partition.graph.outputs, MutablePoolBuilder()
    kept = set(results)
    temporaries = {
        index: pool.append(types[index].nbytes, partition.boundaries[index].preference)
        for stage in partition.stages
        for index in stage.outputs
        if index not in kept and types[index].is_static and types[index].size
    }
    outputs = tuple(
        room_for(type_.dtype, type_.extents, partition.boundaries[index].preference)
        if type_.is_static
        else None
        for index, type_ in zip(results, map(types.__getitem__, results), strict=True)
    )
    shapes = tuple(types[index].shape for index in results)
    return Layout(types, outputs, shapes, temporaries, pool.size)


def lay_out_unknown(partition: Partition) -> Layout:
    """Leaves each tensor's size to its writer."""
    tensors = partition.graph.tensors
    return lay_out(partition, {index: tensors[index].type.with_shape(None) for index in partition.boundaries})
