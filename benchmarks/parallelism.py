"""How many cores each model could use: its work over its critical path, as the CPU cuts it for many threads.

python -m benchmarks.parallelism [--threads N] [FILE ...]

These are predictions from the lowering's own counts of cycles, so they need no large machine. A command ends
before the next begins, and sharing one costs a handover. Memory bandwidth is left out.
"""

import argparse
import math
from pathlib import Path
from unittest import mock

import nnsched
from benchmarks.timing import models_folder
from nnsched.devices import CpuDevice
from nnsched.kernels.cpu import lowering
from nnsched.kernels.cpu.assembler import HANDOVER_CYCLES, Command
from nnsched.kernels.cpu.tasks import Series


def commands_of(path: Path, threads: int) -> list[Command]:
    """For the file's stored shape, which is lowered last."""
    with (
        mock.patch.object(lowering, "link", wraps=lowering.link) as link,
        nnsched.Runtime([CpuDevice(threads)], strict=True) as runtime,
    ):
        runtime.compile_sync(path)
    return list(link.call_args.args[0].commands)


def critical_cycles(command: Command, threads: int) -> float:
    listed = (len(each.first) * each.groups if isinstance(each, Series) else 1 for each in command.tasks)
    tasks = sum(listed) if command.count is None else command.count
    return (
        command.cycles * math.ceil(tasks / threads) / tasks + HANDOVER_CYCLES if tasks > 1 else command.cycles
    )


def main(paths: list[Path], threads: int) -> None:
    print(f"| model | commands | work over critical path | predicted gain from {threads} threads |")
    print(f"|{' --- |' * 4}")
    for path in paths or sorted(models_folder().glob("*.tflite")):
        commands = commands_of(path, threads)
        path_cycles = sum(critical_cycles(each, threads) for each in commands)
        work, least_work = (sum(each.cycles for each in some) for some in (commands, commands_of(path, 1)))
        print(
            f"| {path.stem} | {len(commands)} | {work / path_cycles:.1f} | {least_work / path_cycles:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--threads", type=int, default=16)
    main(**vars(parser.parse_args()))
