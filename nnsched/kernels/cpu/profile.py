"""Where a step's time goes, and the limits of the processor to hold that against."""

import ctypes
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array
from nnsched.kernels.cpu.native.measuring import SUMS, Lap, Spin, lap, spin
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.memory import pages
from nnsched.ops.calls import call_of
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Trait

_SPIN_STEPS, _READ_BYTES = 1_000_000, 256 << 20


@dataclass(frozen=True, eq=False)
class Section:
    """Operations that run as one. Native code adds to the totals in each run."""

    operations: Sequence[Operation]
    totals: Array = field(default_factory=lambda: np.zeros(3, np.int64))
    """Nanoseconds, multiply-adds, and the bytes that enter and leave it, weights included."""


@dataclass
class Profile:
    sections: list[Section] = field(default_factory=list)

    def laps(self, graph: Graph, operations: Sequence[Operation]) -> tuple[list[Call], list[Call]]:
        """Adds a section, and gives the calls with which its commands must begin and end."""
        self.sections.append(section := Section(operations))
        written = {index for each in operations for index in each.outputs}
        edges = {index for each in operations for index in each.reads} - written | set(operations[-1].outputs)
        products = (each for each in operations if _multiplies(each.kind))
        multiply_adds = sum(signature_of(each.kind).work(call_of(graph, each)) for each in products)
        moved = sum(type_.nbytes for type_ in graph.types(list(edges)))
        if Trait.RESHAPE in signature_of(operations[0].kind).traits:
            moved = 0
        elif "GATHER" in operations[0].kind:  # It reads only the rows that it writes.
            moved = 2 * graph.tensors[operations[-1].outputs[0]].type.nbytes
        totals = pages.address_of(section.totals)
        return [lap(Lap(totals, -1, 0, 0))], [lap(Lap(totals, 1, multiply_adds, moved))]

    def clear(self) -> None:
        for section in self.sections:
            section.totals[:] = 0


def _multiplies(kind: str) -> bool:
    return (
        Trait.LAYER in signature_of(kind).traits
        or kind in ("ATTENTION", "BATCH_MATMUL", "GRU")
        or "LSTM" in kind
    )


def multiply_adds_per_second() -> float:
    """In float32, on one core."""
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(spin.address(Spin))
    memory = np.zeros(64, np.float32)
    record, times = np.array(Spin(pages.address_of(memory), _SPIN_STEPS)), []
    for _ in range(50):
        start = time.perf_counter()
        function(pages.address_of(record), 0, 0)
        times.append(time.perf_counter() - start)
    return SUMS * _SPIN_STEPS * target.current().lanes / min(times)


def bytes_per_second(threads: int) -> float:
    """For a plain read of more than the caches hold."""
    (memory := pages.allocate(_READ_BYTES)).fill(1)
    parts, times = np.array_split(memory.view(np.int32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(9):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(time.perf_counter() - start)
    return _READ_BYTES / min(times)
