"""nnsched bench"""

import time
from functools import partial
from itertools import groupby
from typing import Annotated

import numpy as np
import typer

from nnsched.cli import feeding, options, terminal
from nnsched.cli.pictures import normalization_from
from nnsched.cli.wording import ranges
from nnsched.core.errors import require
from nnsched.devices import CpuDevice
from nnsched.kernels.cpu.profile import Profile, bytes_per_second, multiply_adds_per_second


def bench(
    model: options.ModelArgument,
    inputs: options.InputsArgument = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 100,
    warmup: Annotated[int, typer.Option(min=0, help="How many to make before those.")] = 5,
    layers: Annotated[bool, typer.Option("--layers", help="Also show where the CPU's time goes.")] = False,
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
        cpu = next((each for each in setup.runtime.devices if isinstance(each, CpuDevice)), None)
        require(cpu or not layers, "--layers times the parts of the cpu device, so add -d cpu")
        profile = Profile()
        if cpu and layers:
            cpu.profile = profile
        net = setup.compile()
        compiling = loading + time.perf_counter() - started
        with (
            options.tracing(trace_file, setup.runtime.devices) as trace,
            terminal.counting("Running", range(warmup + runs)) as rounds,
        ):
            run = net.run_sync if trace is None else partial(net.run_sync, trace=trace)
            for number in rounds:
                if number == warmup:
                    profile.clear()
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
    if cpu and layers:
        _show_layers(profile, cpu.threads, runs)


def _show_layers(profile: Profile, threads: int, runs: int) -> None:
    arithmetic, memory = threads * multiply_adds_per_second(), bytes_per_second(threads)
    sections = [each for each in profile.sections if each.totals[0] > 0]
    whole, rows = sum(each.totals[0] for each in sections), []
    for section in sections:
        nanoseconds, multiply_adds, moved = section.totals.tolist()
        names = " ".join(name for name, _ in groupby(each.kind for each in section.operations))
        shares = (
            nanoseconds / whole,
            1e9 * multiply_adds / nanoseconds / arithmetic,
            1e9 * moved / nanoseconds / memory,
        )
        places = ranges(each.origin.index for each in section.operations)
        rows.append(
            [places, names, terminal.duration(nanoseconds / runs / 1e9), *(f"{each:.0%}" for each in shares)]
        )
    terminal.say()
    terminal.table(
        ["operations", "as", "mean", "of the time", "of arithmetic limit", "of memory limit"], rows
    )
    terminal.say(
        f"The limits for a second are {arithmetic / 1e9:.0f} billion float32 multiply-adds and "
        f"{memory / 1e9:.0f} GB. 8-bit products, Winograd's method and the caches can pass them."
    )
