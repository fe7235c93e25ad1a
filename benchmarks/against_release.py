"""Times this checkout beside another, such as the latest release, on plain, blocking and bound runs.

python -m benchmarks.against_release OTHER_CHECKOUT [--rounds N] [PART OF A MODEL'S NAME ...]

The two run in processes of their own, and take turns. A ratio above 1 means that this one is faster.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.devices import CpuDevice

WAYS = "await run", "run_sync", "bound"


async def serve(path: str, threads: int) -> None:
    """Times each way for one turn whenever a line arrives."""
    async with nnsched.Runtime([CpuDevice(threads)]) as runtime:
        net = await runtime.compile(path)
        inputs = [np.zeros_like(each) if each.dtype == np.int64 else each for each in random_inputs(net)]
        binding = net.bind(*inputs, out=[each.copy() for each in await net.run(*inputs)])
        ways = partial(net.run, *inputs), partial(net.run_sync, *inputs), binding.run
        print(flush=True)
        for line in sys.stdin:
            print((await interleaved([ways[int(line)]], 1)).item(), flush=True)


def measure(checkouts: Sequence[Path], path: Path, threads: int, rounds: int) -> np.ndarray:
    """Seconds by [checkout, way, round]."""
    command = [sys.executable, "-P", __file__, "--serve", str(threads), str(path)]
    servers = [
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": str(each)},
        )
        for each in checkouts
    ]
    for server in servers:
        server.stdout.readline()
    times = np.empty((len(servers), len(WAYS), rounds))
    for turn, way, at in np.ndindex(rounds, len(WAYS), len(servers)):
        print(way, file=servers[at].stdin, flush=True)
        times[at, way, turn] = float(servers[at].stdout.readline())
    for server in servers:
        server.communicate()
    return times


def main(other: Path, names: Sequence[str], rounds: int) -> None:
    headings = "model", "threads", "ms", *WAYS, "plain over bound"
    print(f"| {' | '.join(headings)} |\n|{' --- |' * len(headings)}")
    for path in sorted([*models_folder().glob("*.tflite"), *models_folder().glob("[mu]*.onnx")]):
        for threads in (1, 2) if not names or any(name in path.name for name in names) else ():
            ours, theirs = measure([Path(__file__).parents[1], other], path, threads, rounds)
            ratios = *map(ratio, theirs, ours), ratio(ours[0], ours[2])
            cells = (
                path.name,
                str(threads),
                f"{1e3 * np.median(ours[0]):.3f}",
                *(f"{each:.2f}" for each in ratios),
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        asyncio.run(serve(sys.argv[3], int(sys.argv[2])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("other", type=Path)
        parser.add_argument("names", nargs="*")
        parser.add_argument("--rounds", type=int, default=15)
        main(**vars(parser.parse_intermixed_args()))
