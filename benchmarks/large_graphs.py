"""Loading and compiling a .tflite file of 10,000 operations, against one of 1,000.

python -m benchmarks.large_graphs
"""

import statistics
import time

import numpy as np

import nnsched
from nnsched.devices import CpuDevice, SimulatedDevice
from tests.tflite_files import constant, operator, subgraph, tensor, write

SHAPE = (1, 8, 8, 8)


def residual_network(operations: int) -> bytes:
    rng, operators = np.random.default_rng(0), []
    image = x = tensor(SHAPE)
    for _ in range(operations // 4):
        mixed, bent, scaled, total = (tensor(SHAPE) for _ in range(4))
        weights = constant(rng.random((8, 1, 1, 8), np.float32)), constant(np.zeros(8, np.float32))
        operators += [
            operator("CONV_2D", [x, *weights], [mixed], "Conv2DOptions", strideW=1, strideH=1),
            operator("HARD_SWISH", [mixed], [bent]),
            operator("MUL", [bent, constant(0.5)], [scaled], "MulOptions"),
            operator("ADD", [scaled, x], [total], "AddOptions"),
        ]
        x = total
    return write(subgraph([image], [x], operators))


def seconds(runtime: nnsched.Runtime, file: bytes, placement: str) -> float:
    start = time.perf_counter()
    net = runtime.compile_sync(nnsched.load(file), placement=placement)
    elapsed = time.perf_counter() - start
    net.close()
    return elapsed


if __name__ == "__main__":
    files = residual_network(1000), residual_network(10_000)
    for placement, drivers in (("cost", []), ("android", [SimulatedDevice("hidl-1.2")])):
        with nnsched.Runtime([*drivers, CpuDevice()], strict=True) as runtime:
            seconds(runtime, files[0], placement)  # Compiles the kernels.
            rounds = [[seconds(runtime, file, placement) for file in files] for _ in range(3)]
        small, large = np.median(rounds, axis=0)
        times = statistics.median(second / first for first, second in rounds)
        names = " and ".join([*(driver.name for driver in drivers), "cpu"])
        print(f"On {names}: {small:.2f} s and {large:.2f} s, a ratio of {times:.1f}")
