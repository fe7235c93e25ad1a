"""What the benchmarks share: the models, inputs for them, and interleaved timing."""

import inspect
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import nnsched
from nnsched.graph.types import Array

TURN_SECONDS = 0.04
"""Short, so that the contenders meet the machine in the same mood."""
PAUSE_SECONDS = 0.1
"""Starts each turn, to let the spinning threads of whatever ran last go to sleep."""


def models_folder() -> Path:
    if "NNSCHED_TEST_DATA" not in os.environ:
        sys.exit("set NNSCHED_TEST_DATA to a folder that has the .tflite files in models/")
    return Path(os.environ["NNSCHED_TEST_DATA"], "models")


def random_inputs(net: nnsched.Net) -> list[Array]:
    rng = np.random.default_rng(0)
    return [
        (rng.random(each.type.extents) * (1 if each.dtype.kind == "f" else 127)).astype(each.dtype)
        for each in net.inputs
    ]


async def _turn(function: Callable[[], object], between: Callable[[], object]) -> float:
    times: list[float] = []
    time.sleep(PAUSE_SECONDS)
    end = time.perf_counter() + TURN_SECONDS
    while len(times) < 5 or time.perf_counter() < end:
        between()
        start = time.perf_counter()
        result = function()
        if inspect.iscoroutine(result):
            await result
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def interleaved(
    functions: Sequence[Callable[[], object]], rounds: int, between: Callable[[], object] = lambda: None
) -> Array:
    """Seconds for one call of each function, by [function, round]. The functions take turns."""
    return np.array([[await _turn(function, between) for function in functions] for _ in range(rounds)]).T


def ratio(first: Array, second: Array) -> float:
    """Round by round, since the machine's speed drifts."""
    return float(np.median(first / second))
