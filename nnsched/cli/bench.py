"""nnsched bench"""

import time
from typing import Annotated

import numpy as np
import typer

from nnsched.cli import options, terminal
from nnsched.cli.files import read_inputs
from nnsched.core.errors import require
from nnsched.graph.types import Array
from nnsched.runtime.tensors import TensorInfo


def bench(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    warmup: Annotated[int, typer.Option(min=0, help="How many to make before those.")] = 5,
    devices: options.DevicesOption = None,
    placement: options.PlacementOption = options.Placement.COST,
    goal: options.GoalOption = options.Goal.FAST_SINGLE_ANSWER,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
) -> None:
    """Time a model's runs, on the inputs given or on random ones."""
    started, seconds = time.perf_counter(), []
    with options.compiled(
        model, devices, threads=threads, placement=placement, goal=goal, signature=signature, shapes=shapes
    ) as net:
        compiling = time.perf_counter() - started
        arrays = read_inputs(inputs, net.inputs) if inputs else [_made_up(info) for info in net.inputs]
        with terminal.counting("Running", range(warmup + runs)) as rounds:
            for _ in rounds:
                started = time.perf_counter()
                net.run_sync(*arrays)
                seconds.append(time.perf_counter() - started)
    used = dict.fromkeys(options.label(step.device) for step in net.plan.steps)
    terminal.say(f"{net.name} on {', '.join(used)}: loaded and compiled in {terminal.duration(compiling)}")
    figures = map(terminal.duration, np.percentile(seconds[warmup:], [0, 50, 90, 99]))
    terminal.table(
        ["runs", "least", "median", "90%", "99%"],
        [[f"{runs}{' (simulated)' * options.rests_on_simulation(net)}", *figures]],
    )


def _made_up(info: TensorInfo) -> Array:
    """Plain integers may be indices or sizes, so they stay zero."""
    require(info.type.is_static, f"input {info} has no known shape; give --shape, or a file")
    shape, rng = info.type.extents, np.random.default_rng(0)
    if info.is_quantized:
        limits = np.iinfo(info.dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape), info.dtype)
    return np.asarray(rng.random(shape) if info.dtype.kind == "f" else np.zeros(shape), info.dtype)
