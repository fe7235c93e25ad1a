"""The most multiply-adds that one core can do in a second, from registers alone."""

import ctypes
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import multiply_add

SUMS, STEPS = 12, 1_000_000


class Spin(NamedTuple):
    memory: int
    steps: int


@Kernel
def spin() -> Callable[[Spin], None]:
    begin = staged(lambda memory: [load(memory + 4 * at) for at in range(SUMS)])
    step = staged(lambda sums: [multiply_add(each, each, each) for each in sums])
    end = staged(lambda memory, sums: store(memory, sum(sums)))

    def run(p: Spin) -> None:
        sums = begin(p.memory)
        for _ in range(p.steps):
            sums = step(sums)
        end(p.memory, sums)

    return run


def float_multiply_adds_per_second() -> float:
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(spin.address(Spin))
    memory = np.zeros(64, np.float32)
    record, times = np.array(Spin(memory.ctypes.data, STEPS)), []
    for _ in range(50):
        start = time.perf_counter()
        function(record.ctypes.data, 0, 0)
        times.append(time.perf_counter() - start)
    return SUMS * STEPS * target.current().lanes / float(np.median(times))


if __name__ == "__main__":
    print(f"{float_multiply_adds_per_second() / 1e9:.1f} billion float32 multiply-adds a second")
