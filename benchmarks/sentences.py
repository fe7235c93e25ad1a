"""MiniLM on sentences of many lengths: memory, and the rate of many short requests.

python -m benchmarks.sentences
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

import nnsched
from benchmarks.against_onnx import onnx_runtime, sentences
from nnsched.devices import CpuDevice
from nnsched.graph.types import Array
from tests import hub_models
from tests.leaks import resident_bytes

THREADS, MAX_BATCH, CLIENTS, REQUESTS, ROUNDS = 2, 16, 64, 640, 7
RUNS = 5000
Serve = Callable[..., Awaitable[object]]


async def seconds(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return time.perf_counter() - start


async def memory(net: nnsched.Net) -> None:
    for run, length in enumerate(np.random.default_rng(0).integers(1, 129, RUNS), 1):
        await net.run(*sentences(1, length))
        if run % 1000 == 0:
            print(f"After {run} runs of 1 to 128 tokens: {resident_bytes() / 2**20:.0f} MiB resident")


def simple_batcher(run: Callable[..., list[Array]]) -> tuple[Serve, asyncio.Task[None]]:
    """Takes whatever waits, pads it to the longest, and runs it on a thread."""
    queue: asyncio.Queue[tuple[Sequence[Array], asyncio.Future[Array]]] = asyncio.Queue()

    async def work() -> None:
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH - 1))]
            lengths = [inputs[0].shape[1] for inputs, _ in batch]
            padded = np.zeros((3, len(batch), max(lengths)), np.int64)
            for row, (inputs, _) in enumerate(batch):
                padded[:, row : row + 1, : lengths[row]] = inputs
            (results,) = await asyncio.to_thread(run, *padded)
            for (_, reply), result, length in zip(batch, results, lengths, strict=True):
                reply.set_result(result[None, :length])

    def serve(*inputs: Array) -> asyncio.Future[Array]:
        queue.put_nowait((inputs, reply := asyncio.get_running_loop().create_future()))
        return reply

    return serve, asyncio.create_task(work())


async def rate(serve: Serve, lengths: range) -> float:
    requests = iter([sentences(1, length) for length in np.random.default_rng(0).choice(lengths, REQUESTS)])

    async def client() -> None:
        for inputs in requests:
            await serve(*inputs)

    await asyncio.sleep(0.1)  # For the other's threads to stop spinning.
    return REQUESTS / await seconds(asyncio.gather(*(client() for _ in range(CLIENTS))))


async def main() -> None:
    async with nnsched.Runtime([CpuDevice(THREADS)], strict=True) as runtime:
        net = await runtime.compile(hub_models.minilm())
        await memory(net)
        batching = await runtime.compile(hub_models.minilm(), max_batch=MAX_BATCH)
        peer, worker = simple_batcher(onnx_runtime(hub_models.minilm(), THREADS))
        for lengths in range(8, 9), range(16, 17), range(6, 25):
            rounds = [[await rate(each, lengths) for each in (batching.run, peer)] for _ in range(ROUNDS)]
            ours, theirs = np.array(rounds).T
            print(
                f"{lengths[0]} to {lengths[-1]} tokens: {np.median(ours):.0f} requests a second, "
                f"and ONNX Runtime {np.median(theirs):.0f}; ratio {np.median(ours / theirs):.2f}"
            )
        worker.cancel()


if __name__ == "__main__":
    asyncio.run(main())
