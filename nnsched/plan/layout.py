"""Where a partition's boundary tensors lie, for one set of shapes."""

from collections.abc import Mapping
from dataclasses import dataclass

from nnsched.graph.graph import Graph
from nnsched.graph.types import TensorType
from nnsched.memory.pools import Location, MutablePoolBuilder
from nnsched.plan.plan import Partition


@dataclass(frozen=True, slots=True)
class Layout:
    types: Mapping[int, TensorType]
    """Of each boundary tensor."""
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
    return Layout(types, temporaries, pool.size)
