"""What new shapes cost a batcher, an urgent neighbour, memory and a loop.

python -m benchmarks.shape_costs FOLDER [batches | urgent | positions | nonzero | scan ...]

FOLDER is that of `fresh_shapes`, and needs only minilm.onnx. `urgent` also reads NNSCHED_TEST_DATA.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import nnsched
from benchmarks.against_onnx import noise, onnx_runtime, sentences
from benchmarks.fresh_shapes import JOBS
from benchmarks.sentences import MAX_BATCH, THREADS, rate, seconds, simple_batcher
from benchmarks.sharing import turn
from benchmarks.timing import models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array
from tests.leaks import resident_bytes

ROUNDS = 5
MINILM = JOBS["minilm"]
REPEATED_LENGTHS = 64, 256
"""Longer texts make longer tasks, and the stream of new shapes soon runs out of short ones."""


async def batches(runtime: nnsched.Runtime, folder: Path) -> None:
    """Each round has a net and a session that have never run."""
    rounds = []
    for _ in range(ROUNDS):
        net = await runtime.compile(folder / MINILM.file, max_batch=MAX_BATCH)
        peer, worker = simple_batcher(onnx_runtime(folder / MINILM.file, THREADS))
        rounds.append([await rate(each, range(6, 25)) for each in (net.run, peer)])
        worker.cancel()
    ours, theirs = np.array(rounds).T
    print(
        f"Batched MiniLM from its first request: {np.median(ours):.0f} requests a second, "
        f"and ONNX Runtime {np.median(theirs):.0f}; ratio {ratio(ours, theirs):.2f}"
    )


async def urgent(runtime: nnsched.Runtime, folder: Path) -> None:
    face = await runtime.compile(models_folder() / "face_detection_f16.tflite")
    detect = partial(face.run, *random_inputs(face), priority=nnsched.Priority.HIGH)

    async def turns() -> list[list[float]]:
        net, feeds = await runtime.compile(folder / MINILM.file), MINILM.feeds()
        embed = partial(net.run, priority=nnsched.Priority.LOW)
        repeats = [partial(embed, *sentences(1, length)) for length in REPEATED_LENGTHS]
        await asyncio.gather(detect(), *(each() for each in repeats))
        return [(await turn(detect, [client]))[0] for client in (lambda: embed(next(feeds)), *repeats)]

    rounds = [await turns() for _ in range(ROUNDS)]
    new, *others = (1e3 * np.percentile(np.concatenate(each), 99) for each in zip(*rounds, strict=True))
    print(f"Urgent p99 beside new shapes: {new:.2f} ms")
    for length, old in zip(REPEATED_LENGTHS, others, strict=True):
        print(f"Beside {length} tokens again and again: {old:.2f} ms; ratio {new / old:.2f}")


async def compiled(runtime: nnsched.Runtime, graph: str, **constants: Array) -> nnsched.Net:
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + graph)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        return await runtime.compile(path)


async def growth(name: str, net: nnsched.Net, inputs: Iterable[Array]) -> None:
    """Counts from after the first run, which loads the kernels."""
    resident = []
    for each in inputs:
        await net.run(each)
        resident.append(resident_bytes() / 2**20)
    quarters = (f"{part[-1] - resident[0]:.0f}" for part in np.array_split(resident, 4))
    print(f"{name}: MiB of growth after each quarter of {len(resident)} runs: {', '.join(quarters)}")


async def positions(runtime: nnsched.Runtime, _: Path) -> None:
    graph = """positions (float[n, 768] x) => (float[n, 768] y) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)
        length = Gather(shape, zero)
        places = Range(zero, length, one)
        y = Gather(table, places)
    }"""
    net = await compiled(runtime, graph, table=noise(512, 768))
    await growth("Gather of a Range", net, (noise(length, 768) for length in range(1, 513)))


async def nonzero(runtime: nnsched.Runtime, _: Path) -> None:
    graph = """nonzero (float[n, 16] x) => (float[found] y) <float half = {0.5}> {
        high = Greater(x, half)
        columns = NonZero(high)
        places = Transpose(columns)
        y = GatherND(x, places)
    }"""
    net, rng = await compiled(runtime, graph), np.random.default_rng(0)
    inputs = (rng.random((rows, 16), np.float32) for rows in range(1, 401) for _ in range(40))
    await growth("GatherND of a NonZero", net, inputs)


async def scan(runtime: nnsched.Runtime, _: Path) -> None:
    graph = """scan (float[1, 16] start, float[n, 1, 16] x) => (float[1, 16] end, float[n, 1, 16] y) {
        end, y = Scan <num_scan_inputs = 1, body = step (float[1, 16] state, float[1, 16] row)
            => (float[1, 16] next, float[1, 16] out) {
            mixed = MatMul(state, weights)
            sum = Add(mixed, row)
            next = Tanh(sum)
            out = Identity(next)
        }> (start, x)
    }"""
    net = await compiled(runtime, graph, weights=noise(16, 16) / 16)
    feeds = [(noise(1, 16), noise(steps, 1, 16)) for steps in range(200, 210)]
    times = np.array([[await seconds(net.run(*each)) / len(each[1]) for _ in range(2)] for each in feeds])
    first, second = 1e6 * np.median(times, 0)
    print(
        f"A step of a small Scan: {1e6 * times[0, 0]:.1f} µs in the net's first run, "
        f"{first:.1f} at a new length, and {second:.1f} at the same length again"
    )


PARTS = {each.__name__: each for each in (batches, urgent, positions, nonzero, scan)}


def measure(name: str, folder: Path) -> None:
    with nnsched.Runtime([CpuDevice(THREADS)], strict=True) as runtime:
        asyncio.run(PARTS[name](runtime, folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}")
    # Each part has a process of its own, since memory that another had freed would hide growth.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.names:
            pool.apply(measure, (name, arguments.folder))
