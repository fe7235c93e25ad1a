"""An urgent model beside bulk work on two threads, and a fenced chain beside a busy event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import nnsched
from benchmarks.against_litert import litert
from benchmarks.timing import models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice

PERIOD, BULK_CLIENTS, TURN_SECONDS, ROUNDS = 0.010, 4, 2.0, 8
CHAIN = 20

Client = Callable[[], Awaitable[object]]


async def turn(urgent: Client, bulk: Sequence[Client]) -> tuple[list[float], float]:
    """The urgent requests' latencies, from when each was due, and bulk runs a second."""
    start, latencies = time.perf_counter(), []
    end = start + TURN_SECONDS

    async def keep_running(client: Client) -> int:
        count = 0
        while time.perf_counter() < end:
            await client()
            count += 1
        return count

    async def keep_time() -> None:
        for due in np.arange(start + PERIOD, end, PERIOD):
            await asyncio.sleep(due - time.perf_counter())
            await urgent()
            latencies.append(time.perf_counter() - due)

    *counts, _ = await asyncio.gather(*map(keep_running, bulk), keep_time())
    return latencies, sum(counts) / (time.perf_counter() - start)


async def priorities() -> None:
    paths = [models_folder() / f"{name}.tflite" for name in ("face_detection_f16", "ssd_mobilenet_v1_uint8")]
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1 + BULK_CLIENTS))
    async with nnsched.Runtime([CpuDevice(2)]) as runtime:
        face, ssd = [await runtime.compile(path) for path in paths]
        urgent = partial(face.run, *random_inputs(face), priority=nnsched.Priority.HIGH)
        bulk = partial(ssd.run, *random_inputs(ssd), priority=nnsched.Priority.LOW)
        jobs = [(paths[0], face), *[(paths[1], ssd)] * BULK_CLIENTS]
        theirs = [partial(asyncio.to_thread, litert(path, 1, random_inputs(net))) for path, net in jobs]
        contenders = {
            "nnsched": (urgent, [bulk] * BULK_CLIENTS),
            "nnsched, idle": (urgent, []),
            "LiteRT": (theirs[0], theirs[1:]),
        }
        rounds = [[await turn(*clients) for clients in contenders.values()] for _ in range(ROUNDS)]
    for name, turns in zip(contenders, zip(*rounds, strict=True), strict=True):
        latencies, rates = zip(*turns, strict=True)
        median, tail = 1e3 * np.percentile(np.concatenate(latencies), [50, 99])
        bulk_rate = f"{np.mean(rates):.0f} bulk runs a second"
        print(f"{name}: urgent {median:.2f} ms median, {tail:.2f} ms at 99%; {bulk_rate}")


async def chain(net: nnsched.Net, *, busy: bool) -> float:
    inputs, after = random_inputs(net), (go := nnsched.Fence())
    for _ in range(CHAIN):
        after = net.start(*inputs, after=[after]).fence
    start = time.perf_counter()
    go.signal()
    while busy and not after.done():
        pass
    await after
    return time.perf_counter() - start


async def chains() -> None:
    async with nnsched.Runtime([CpuDevice(1)]) as runtime:
        for name in ("face_detection_f16", "mobilenet_v2_f32"):
            net = await runtime.compile(models_folder() / f"{name}.tflite")
            rounds = [[await chain(net, busy=busy) for busy in (False, True)] for _ in range(15)]
            idle, busy = np.array(rounds).T
            slowdown = f"{ratio(busy, idle):.2f} times as long while the loop's thread runs Python"
            print(f"{CHAIN} fenced runs of {name}: {1e3 * np.median(idle):.1f} ms, and {slowdown}")


if __name__ == "__main__":
    asyncio.run(priorities())
    asyncio.run(chains())
