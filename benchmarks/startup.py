"""How long a new process takes to give its first result, and to open a large model.

python -m benchmarks.startup [FILE.onnx ...]

With no file, it times MobileNet v2 from the start of the process, with an empty kernel cache and a full one,
beside LiteRT. A file is timed from `compile` on, with and without `cache=`, beside ONNX Runtime.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import models_folder, ratio

ROUNDS = 5
FIRST_RESULT = """
import asyncio, sys, numpy, nnsched

async def main():
    async with nnsched.Runtime() as runtime:
        net = await runtime.compile(sys.argv[1])
        await net.run(numpy.zeros(net.inputs[0].shape, net.inputs[0].dtype))
        print("done", flush=True)

asyncio.run(main())
"""
LITERT = """
import sys
from ai_edge_litert.interpreter import Interpreter

interpreter = Interpreter(sys.argv[1], num_threads=2)
interpreter.allocate_tensors()
interpreter.invoke()
print("done", flush=True)
"""
OPEN = """
import sys, time, nnsched

start = time.perf_counter()
with nnsched.Runtime() as runtime:
    net = runtime.compile_sync(sys.argv[1], cache=sys.argv[2] or None)
    print(time.perf_counter() - start)
"""
ONNX_RUNTIME = """
import sys, time, onnxruntime

start = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1])
print(time.perf_counter() - start)
"""


def first_result(script: str, model: Path, kernels: str) -> float:
    start, environment = time.perf_counter(), {**os.environ, "NNSCHED_CACHE_DIR": kernels}
    command = [sys.executable, "-c", script, model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        if not process.stdout or not process.stdout.readline():
            sys.exit(f"{model.name} gave no result")
        return time.perf_counter() - start


def first_results(model: Path) -> None:
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as kernels:
            rounds.append(
                [first_result(each, model, kernels) for each in (FIRST_RESULT, FIRST_RESULT, LITERT)]
            )
    report(model.stem, ("cold", "warm", "LiteRT"), rounds)


def openings(model: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        commands = [
            [sys.executable, "-c", script, model, folder]
            for script, folder in ((OPEN, ""), (OPEN, cache), (ONNX_RUNTIME, ""))
        ]
        _, *rounds = ([float(subprocess.check_output(each)) for each in commands] for _ in range(1 + ROUNDS))
    report(str(model), ("with kernels cached", "with cache=", "ONNX Runtime"), rounds)


def report(title: str, names: tuple[str, ...], rounds: list[list[float]]) -> None:
    """The last of each round is the peer's."""
    times = np.array(rounds).T
    parts = (
        f"{name} {np.median(each):.2f} s ({ratio(each, times[-1]):.1f} times)"
        for name, each in zip(names, times, strict=True)
    )
    print(f"{title}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        openings(Path(name))
    for path in () if sys.argv[1:] else sorted(models_folder().glob("mobilenet_v2_*.tflite")):
        first_results(path)
