"""Times `await net.run(x)` beside LiteRT, interleaved in one process, on one and on two threads.

python -m benchmarks.against_litert [--rounds N] [PART OF A MODEL'S NAME | FILE.tflite ...]

The wheel of mediapipe 0.10.14 has more models, in mediapipe/modules.
"""

import argparse
import asyncio
import statistics
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array
from nnsched.kernels.cpu.profile import multiply_adds_per_second
from nnsched.ops.calls import work

SMALL_SECONDS = 1e-4
HEADINGS = (
    "model",
    "ms",
    "LiteRT",
    "speed-up",
    "ms on 2",
    "LiteRT",
    "speed-up",
    "2 over 1",
    "LiteRT",
    "of limit",
)


def litert(path: Path, threads: int, inputs: Sequence[Array]) -> Callable[[], object]:
    """The same job as ours: arrays in, new arrays out."""
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    feeds = [
        (detail["index"], array)
        for detail, array in zip(interpreter.get_input_details(), inputs, strict=True)
    ]
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


async def measure(model: nnsched.Model, path: Path, rounds: int) -> Array:
    """Ours and LiteRT's on one thread, then on two."""
    functions = []
    async with AsyncExitStack() as stack:
        for threads in (1, 2):
            runtime = await stack.enter_async_context(nnsched.Runtime([CpuDevice(threads)], strict=True))
            net = await runtime.compile(model)
            inputs = random_inputs(net)
            functions += [partial(net.run, *inputs), litert(path, threads, inputs)]
        return await interleaved(functions, rounds)


async def main(names: Sequence[str], rounds: int) -> None:
    paths = [Path(name) for name in names if name.endswith(".tflite")] or [
        path
        for path in sorted(models_folder().glob("*.tflite"))
        if not names or any(name in path.name for name in names)
    ]
    limit, speedups = multiply_adds_per_second(), []
    print(f"One core's limit: {limit / 1e9:.1f} billion float32 multiply-adds a second\n")
    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    for path in paths:
        model = nnsched.load(path)
        one, their_one, two, their_two = await measure(model, path, rounds)
        cells = [path.stem]
        for ours, theirs in ((one, their_one), (two, their_two)):
            small = np.median(their_one) <= SMALL_SECONDS
            gain = f"{1e6 * np.median(ours - theirs):+.0f} µs" if small else f"{ratio(theirs, ours):.2f}"
            cells += [f"{1e3 * np.median(ours):.3f}", f"{1e3 * np.median(theirs):.3f}", gain]
        share = sum(work(model.graph, each) or 0 for each in model.graph.operations) / np.median(one) / limit
        cells += [f"{ratio(one, two):.2f}", f"{ratio(their_one, their_two):.2f}", f"{share:.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        speedups += [] if small else [(ratio(their_one, one), ratio(their_two, two))]
    for threads, each in enumerate(zip(*speedups, strict=True), 1):
        print(f"\nGeometric mean above 0.1 ms, on {threads}: {statistics.geometric_mean(each):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=25)
    asyncio.run(main(**vars(parser.parse_args())))
