"""How a runtime gets on with the rest of its process: the event loop, numpy's threads, and when idle."""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable
from functools import partial

import numpy as np

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice

BEAT = 0.001


async def heartbeat(name: str, work: Awaitable[object]) -> None:
    task, delays = asyncio.ensure_future(work), []
    while not task.done():
        due = time.perf_counter() + BEAT
        await asyncio.sleep(BEAT)
        delays.append(1e3 * (time.perf_counter() - due))
    await task
    print(f"A 1 ms heartbeat {name} is at most {max(delays):.1f} ms late")


async def main() -> None:
    path = models_folder() / "mobilenet_v2_f32.tflite"
    async with nnsched.Runtime([CpuDevice(2)]) as two, nnsched.Runtime([CpuDevice(1)]) as one:
        await heartbeat("during a cold compile", two.compile(path))
        nets = [await runtime.compile(path) for runtime in (one, two)]
        runs = [partial(net.run, *random_inputs(net)) for net in nets]

        async def keep_running() -> None:
            for _ in range(200):
                await runs[1]()

        await heartbeat("during runs on two threads", asyncio.gather(keep_running(), keep_running()))

        matrix = np.ones((256, 256), np.float32)
        times = await interleaved(runs, rounds=25, between=lambda: matrix @ matrix)
        print(f"After numpy matrix products, two threads are {ratio(*times):.2f} times as fast as one")

        await asyncio.sleep(0.5)
        await runs[1]()
        used = time.process_time()
        await asyncio.sleep(2)
        print(f"Idle for 2 s after a run, the process uses {(time.process_time() - used) / 2:.2%} of a core")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NNSCHED_CACHE_DIR"]:
        asyncio.run(main())
