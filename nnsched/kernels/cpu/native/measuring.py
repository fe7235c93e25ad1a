"""Kernels that measure: the time that other kernels take, and the most that a core can do."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.system import now
from nnsched.kernels.simd.access import fetch_add, load, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import multiply_add

SUMS = 12


class Lap(NamedTuple):
    """Adds `sign` times the clock to the first of the words at `totals`, and the amounts to the next two."""

    totals: int
    sign: int
    multiply_adds: int
    moved_bytes: int


class Spin(NamedTuple):
    memory: int
    steps: int


@Kernel
def lap() -> Callable[[Lap], None]:
    def run(p: Lap) -> None:
        fetch_add(p.totals, p.sign * now())
        fetch_add(p.totals + 8, p.multiply_adds)
        fetch_add(p.totals + 16, p.moved_bytes)

    return run


@Kernel
def spin() -> Callable[[Spin], None]:
    """Each step is SUMS vectors of multiply-adds, from registers alone."""
    begin = staged(lambda memory: [load(memory + 4 * at) for at in range(SUMS)])
    step = staged(lambda sums: [multiply_add(each, each, each) for each in sums])
    end = staged(lambda memory, sums: store(memory, sum(sums[1:], sums[0])))

    def run(p: Spin) -> None:
        sums = begin(p.memory)
        for _ in range(p.steps):
            sums = step(sums)
        end(p.memory, sums)

    return run
