"""nnsched bench"""

import time
from functools import partial
from typing import Annotated

import numpy as np
import typer

from nnsched.cli import feeding, options, terminal
from nnsched.cli.pictures import normalization_from


def bench(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    warmup: Annotated[int, typer.Option(min=0, help="How many to make before those.")] = 5,
    devices: options.DevicesOption = None,
    placement: options.PlacementOption = options.Placement.COST,
    goal: options.GoalOption = options.Goal.FAST_SINGLE_ANSWER,
    calibrate: options.CalibrateOption = False,
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
    trace_file: options.TraceOption = None,
) -> None:
    """Time a model's runs, on the inputs given or on random ones."""
    started, seconds = time.perf_counter(), []
    with options.set_up(
        model, devices, placement, goal, calibrate, threads=threads, signature=signature, shapes=shapes
    ) as setup:
        loading = time.perf_counter() - started
        setup, arrays = feeding.from_files_or_random(setup, inputs, normalization_from(mean, std))
        started = time.perf_counter()
        net = setup.compile()
        compiling = loading + time.perf_counter() - started
        with (
            options.tracing(trace_file, setup.runtime.devices) as trace,
            terminal.counting("Running", range(warmup + runs)) as rounds,
        ):
            run = net.run_sync if trace is None else partial(net.run_sync, trace=trace)
            for _ in rounds:
                started = time.perf_counter()
                run(*arrays)
                seconds.append(time.perf_counter() - started)
    used = dict.fromkeys(options.label(step.device) for step in net.plan.steps)
    readying = "loaded, calibrated and compiled" if calibrate else "loaded and compiled"
    terminal.say(f"{net.name} on {', '.join(used)}: {readying} in {terminal.duration(compiling)}")
    figures = map(terminal.duration, np.percentile(seconds[warmup:], [0, 50, 90, 99]))
    terminal.table(
        ["runs", "least", "median", "90%", "99%"],
        [[f"{runs}{' (simulated)' * options.rests_on_simulation(net)}", *figures]],
    )
