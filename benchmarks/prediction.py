"""The CPU's predicted time against its measured time, before and after calibration.

Run it as `python -m benchmarks.prediction [THREADS ...]`. It fails if a model of over 1 ms is out by 30%.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np

import nnsched
from benchmarks.timing import models_folder, random_inputs
from nnsched.devices import Costs, CpuDevice, Device
from nnsched.plan.bodies import with_own_bodies
from nnsched.plan.planner import draft
from nnsched.plan.support import ask
from nnsched.runtime.compile.calibration import calibrate

LONG_SECONDS, TOLERANCE = 1e-3, 0.3
PASSES = 4
"""Over all the models, so that a slow spell of the machine does not fall on just one."""


def encoder(tokens: int = 128, width: int = 384, heads: int = 6, blocks: int = 3) -> nnsched.Model:
    """A transformer, which is like none of the files."""
    b, rng = nnsched.ModelBuilder("transformer (generated)"), np.random.default_rng(0)

    def dense(x, outputs):
        return b.fully_connected(x, rng.normal(0, 0.03, (outputs, x.shape[-1])).astype(np.float32))

    def by_head(x):
        return b.transpose(b.reshape(dense(x, width), shape=(tokens, heads, -1)), perm=(1, 0, 2))

    x = b.input("x", (tokens, width))
    for _ in range(blocks):
        attention = b.softmax(b.mul(b.batch_matmul(by_head(x), by_head(x), adj_y=True), 0.125))
        mixed = b.transpose(b.batch_matmul(attention, by_head(x)), perm=(1, 0, 2))
        x = b.l2_normalization(b.add(x, dense(b.reshape(mixed, shape=(tokens, width)), width)))
        x = b.l2_normalization(b.add(x, dense(b.gelu(dense(x, 4 * width)), width)))
    return b.build(x)


def models() -> Iterator[nnsched.Model]:
    yield from map(nnsched.load, sorted(models_folder().glob("*.tflite")))
    yield encoder()


def predicted(model: nnsched.Model, cpu: Device, measured: dict[Device, Costs]) -> float:
    graph, preference = with_own_bodies(model.graph), nnsched.ExecutionPreference.FAST_SINGLE_ANSWER
    return draft(graph, {cpu: ask(cpu, graph)}, "cost", preference, measured).predicted_seconds


def least_seconds(net: nnsched.Net) -> float:
    inputs, times = random_inputs(net), []
    while len(times) < 20 or sum(times) < 0.3:
        start = time.perf_counter()
        net.run_sync(*inputs)
        times.append(time.perf_counter() - start)
    return min(times)


def report(threads: int) -> bool:
    errors, cpu = [], CpuDevice(threads)
    with nnsched.Runtime([cpu]) as runtime:
        start = time.perf_counter()
        measured = calibrate([cpu])
        print(f"\nthreads: {threads}; calibration took {time.perf_counter() - start:.1f} s")
        print(f"{'milliseconds':32}{'measured':>12}{'nominal':>12}{'calibrated':>12}{'error':>8}")
        nets = {model: runtime.compile_sync(model) for model in models()}
        passes = [list(map(least_seconds, nets.values())) for _ in range(PASSES)]
        for model, seconds in zip(nets, np.min(passes, axis=0), strict=True):
            times = seconds, predicted(model, cpu, {}), predicted(model, cpu, measured)
            error = times[2] / times[0] - 1
            print(f"{model.name:32}{''.join(f'{each * 1e3:12.3f}' for each in times)}{error:+8.0%}")
            if seconds > LONG_SECONDS:
                errors.append(error)
    return all(abs(error) <= TOLERANCE for error in errors)


if __name__ == "__main__":
    verdicts = [report(int(threads)) for threads in sys.argv[1:] or (1, 2)]
    sys.exit(None if all(verdicts) else f"a prediction is out by more than {TOLERANCE:.0%}")
