"""From the start of a process to its first MobileNet v2 result, with an empty kernel cache and a full one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import models_folder

SCRIPT = """
import asyncio, sys, numpy, nnsched

async def main():
    async with nnsched.Runtime() as runtime:
        net = await runtime.compile(sys.argv[1])
        await net.run(numpy.zeros(net.inputs[0].shape, net.inputs[0].dtype))
        print("done", flush=True)

asyncio.run(main())
"""


def first_result(model: Path, cache: str) -> float:
    start, environment = time.perf_counter(), {**os.environ, "NNSCHED_CACHE_DIR": cache}
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, model], stdout=subprocess.PIPE, env=environment
    ) as process:
        if not process.stdout or not process.stdout.readline():
            sys.exit(f"{model.name} gave no result")
        return time.perf_counter() - start


if __name__ == "__main__":
    for model in sorted(models_folder().glob("mobilenet_v2_*.tflite")):
        with tempfile.TemporaryDirectory() as cache:
            empty, *full = (first_result(model, cache) for _ in range(6))
        print(f"{model.stem}: {empty:.1f} s cold, {statistics.median(full):.2f} s warm")
