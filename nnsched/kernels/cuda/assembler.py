"""Collects a graph's launches, and then gives each of its tensors a place."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnsched.graph.graph import Graph
from nnsched.graph.types import Array, TensorType
from nnsched.kernels.cuda.kernel import Kernel
from nnsched.kernels.lowering.constants import Constant, Constants
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd.records import BUFFER_SHIFT, Address, flatten, layout_of
from nnsched.memory.blocks import Block, Strategy
from nnsched.memory.preference import MemoryPreference

PREFERENCE = MemoryPreference(256, 16)
"""The alignment of CUDA's own allocations, and the widest load."""
STATUS = 1 << BUFFER_SHIFT
"""A word that is zero until a kernel fails, and then that failure's number. Buffer 0 stands for none."""
_FIRST_BUFFER = 2


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    fields: list[Any]

    @property
    def buffers(self) -> list[int]:
        return [self.fields[at] >> BUFFER_SHIFT for at in layout_of(self.kernel.record).addresses]

    def arguments(self, starts: Mapping[int, int]) -> list[Any]:
        """With real addresses."""
        fields = list(self.fields)
        for at in layout_of(self.kernel.record).addresses:
            fields[at] = resolved(fields[at], starts)
        return fields


def resolved(address: Address, starts: Mapping[int, int]) -> int:
    buffer, offset = divmod(address, 1 << BUFFER_SHIFT)
    return starts[buffer] + offset


class Port(NamedTuple):
    """An input or output."""

    address: Address
    type: TensorType


@dataclass(frozen=True, eq=False)
class Listing:
    """All that a GPU does for one set of shapes, in order."""

    launches: tuple[Launch, ...]
    inputs: tuple[Port | None, ...]
    """None for one that no kernel reads."""
    outputs: tuple[Port, ...]
    bins: tuple[int, ...]
    """The sizes of a run's allocations."""
    places: Mapping[int, tuple[int, int]]
    """For each buffer, its bin and offset."""
    constants: Mapping[int, Constant]
    failures: tuple[str, ...]


class Assembler:
    """Indexing it with a tensor gives that tensor's address."""

    def __init__(self, graph: Graph, constants: Constants, multiprocessors: int) -> None:
        self.graph, self.multiprocessors, self._shared = graph, multiprocessors, constants
        self._buffers: list[int | Constant] = []
        self._addresses: dict[int, Address] = {}
        self._launches: list[Launch] = []
        self._failures: list[str] = []

    def __getitem__(self, index: int) -> Address:
        if index not in self._addresses:
            tensor = self.graph.tensors[index]
            if (value := tensor.value) is None:
                self._addresses[index] = self.buffer(tensor.type.nbytes)
            else:
                self._addresses[index] = self.constant("plain", lambda: np.asarray(value), value)
        return self._addresses[index]

    def alias(self, index: int, other: int) -> None:
        self._addresses[index] = self[other]

    def buffer(self, content: int | Constant) -> Address:
        """A number is a size in bytes."""
        self._buffers.append(content)
        return _FIRST_BUFFER + len(self._buffers) - 1 << BUFFER_SHIFT

    def constant(self, key: Hashable, make: Callable[[], Array], *sources: Array) -> Address:
        """`key` and `sources` must decide what `make` gives."""
        return self.buffer(self._shared.get(key, sources, lambda: np.ascontiguousarray(make())))

    def numbers(self, values: Array) -> Address:
        return self.constant((values.dtype, values.tobytes()), lambda: values)

    def failure(self, message: str) -> int:
        self._failures.append(message)
        return len(self._failures)

    def launch(
        self, body: Callable[..., None], record: Any, blocks: float, threads: int, *variant: Hashable
    ) -> None:
        kernel = Kernel(body, type(record), threads, variant)
        self._launches.append(Launch(kernel, math.ceil(blocks), flatten(record)))

    def finish(self, packing: Strategy) -> Listing:
        def port(index: int) -> Port:
            return Port(self[index], self.graph.tensors[index].type)

        outputs = tuple(map(port, self.graph.outputs))
        inputs = tuple(port(index) if index in self._addresses else None for index in self.graph.inputs)
        ends = ([each.address >> BUFFER_SHIFT for each in ports if each] for ports in (inputs, outputs))
        lives: dict[int, tuple[int, int]] = {}
        for time, used in enumerate([next(ends), *(each.buffers for each in self._launches), next(ends)]):
            for buffer in used:
                lives[buffer] = lives.get(buffer, (time,))[0], time
        contents = {at: each for at, each in enumerate(self._buffers, _FIRST_BUFFER) if at in lives}
        sizes = {at: each for at, each in contents.items() if isinstance(each, int)}
        bins, numbers = packing([Block(size, *lives[at], PREFERENCE) for at, size in sizes.items()]), [*sizes]
        return Listing(
            tuple(self._launches),
            inputs,
            outputs,
            tuple(each.size for each in bins),
            {numbers[n]: (at, offset) for at, each in enumerate(bins) for n, offset in each.offsets.items()},
            {at: each for at, each in contents.items() if isinstance(each, Constant)},
            tuple(self._failures),
        )


@dataclass(frozen=True)
class Rule:
    """Lowers one kind of operation, whose shapes and attributes are all known."""

    emit: Callable[[Assembler, Site], None]
    objection: Callable[[Site], str | None] = lambda site: None
