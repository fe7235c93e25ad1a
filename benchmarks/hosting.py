"""What hosting costs MobileNet v2: time in a process, and throughput on Ray. Run with [ROUNDS]."""

import asyncio
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import numpy as np

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice, ProcessDevice, RayDevice
from tests.local_ray import local_ray

REPLICAS, TURN_SECONDS = 2, 2.0
LOADS = 32, 4
"""Runs in flight. Only under the first do they queue, and so share calls through Ray."""
MODELS = "mobilenet_v2_f32", "mobilenet_v2_uint8"


def path_of(name: str) -> str:
    return str(models_folder() / f"{name}.tflite")


async def added_time(name: str, threads: int, rounds: int) -> None:
    devices = CpuDevice(threads), ProcessDevice("cpu", threads=threads, hang_timeout=None)
    async with nnsched.Runtime(devices) as runtime:
        nets = [await runtime.compile(path_of(name), devices=[each]) for each in devices]
        inputs = random_inputs(nets[0])
        here, hosted = 1e3 * await interleaved([partial(net.run, *inputs) for net in nets], 8 * rounds)
    low, middle, high = np.percentile(hosted - here, [25, 50, 75])
    print(
        f"{name}, {threads} thread(s): {np.median(here):.2f} ms here; a process adds {middle:.2f} ms "
        f"(quartiles {low:.2f} and {high:.2f}; target 0.3)"
    )


async def runs_per_second(net: nnsched.Net, clients: int) -> float:
    inputs, start = random_inputs(net), time.perf_counter()

    async def client() -> int:
        count = 0
        while time.perf_counter() < start + TURN_SECONDS:
            await net.run(*inputs)
            count += 1
        return count

    return sum(await asyncio.gather(*(client() for _ in range(clients)))) / (time.perf_counter() - start)


@cache
def own_net(name: str) -> nnsched.Net:
    return nnsched.Runtime([CpuDevice(1)]).compile_sync(path_of(name))


def independent_turn(name: str) -> float:
    return asyncio.run(runs_per_second(own_net(name), 2))


def throughput(name: str, clients: int, rounds: int) -> None:
    peers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(REPLICAS)]
    with nnsched.Runtime([RayDevice("cpu", replicas=REPLICAS, threads=1, hang_timeout=None)]) as runtime:
        net, rates = runtime.compile_sync(path_of(name)), []
        for _ in range(1 + rounds):
            turns = [peer.submit(independent_turn, name) for peer in peers]
            rates.append((sum(each.result() for each in turns), asyncio.run(runs_per_second(net, clients))))
    for peer in peers:
        peer.shutdown()
    apart, on_ray = np.array(rates[1:]).T  # The first round warms up.
    print(
        f"{name}, {clients} in flight: {np.median(on_ray):.0f} runs/s on {REPLICAS} Ray replicas, "
        f"{np.median(apart):.0f} in independent processes; ratio {ratio(on_ray, apart):.2f} (target 0.8)"
    )


def main(rounds: int = 6) -> None:
    for name in MODELS:
        for threads in (1, 2):
            asyncio.run(added_time(name, threads, rounds))
    with local_ray(cpus=REPLICAS):
        for clients in LOADS:
            for name in MODELS:
                throughput(name, clients, rounds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
