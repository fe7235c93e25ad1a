"""Where a partition's boundary tensors lie, for one set of shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.graph.graph import Graph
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


def lay_out(partition: Partition, shaped: Graph) -> Layout:
    """Temporaries follow one another in step order and never overlap, so steps may run in any order.

    `shaped` is the partition's graph with the shapes of a run.
    """
    types = {index: shaped.tensors[index].type for index in partition.boundaries}
    results, pool = set(shaped.outputs), MutablePoolBuilder()
    temporaries = {
        index: pool.append(types[index].nbytes, partition.boundaries[index].preference)
        for stage in partition.stages
        for index in stage.outputs
        if index not in results and types[index].is_static and types[index].size
    }
    outputs = tuple(
        room_for(type_.dtype, type_.extents, partition.boundaries[index].preference)
        if type_.is_static
        else None
        for index, type_ in zip(shaped.outputs, shaped.types(shaped.outputs), strict=True)
    )
    shapes = tuple(type_.shape for type_ in shaped.types(shaped.outputs))
    return Layout(types, outputs, shapes, temporaries, pool.size)
