"""The options that several commands share, and the compiled net that they describe."""

import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nnsched.cli import terminal
from nnsched.core.errors import BadDataError, as_error, concerning, require
from nnsched.core.policy import ExecutionPreference
from nnsched.devices import CpuDevice, Device, ReferenceDevice, SimulatedDevice
from nnsched.model.load import load
from nnsched.runtime.net import Net
from nnsched.runtime.runtime import Runtime

DEVICE_HELP = "cpu, reference, a stock profile such as hidl-1.2, a profile's file, or MODULE:CLASS."


class Placement(StrEnum):
    COST = "cost"
    ANDROID = "android"


class Goal(StrEnum):
    LOW_POWER = "low-power"
    FAST_SINGLE_ANSWER = "fast"
    SUSTAINED_SPEED = "sustained"


ModelArgument = Annotated[Path, typer.Argument(help="The model's file.")]
InputsArgument = Annotated[
    list[Path] | None,
    typer.Argument(help="Pictures or .npy files in order, or .npz files by name."),
]
DevicesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--device", "-d", metavar="DEVICE", help=f"{DEVICE_HELP} Repeat for several. [default: cpu]"
    ),
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, max=1024, help="For the CPU. [default: all cores]")]
PlacementOption = Annotated[Placement, typer.Option(help="Least predicted time, or as Android would.")]
GoalOption = Annotated[Goal, typer.Option("--prefer", help="What the placement aims for.")]
SignatureOption = Annotated[str | None, typer.Option(metavar="NAME", help="One of the file's entry points.")]
ShapesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1,2,3", help="Plan for an input of this shape. Repeat for several."
    ),
]


def device_from(text: str, threads: int | None = None) -> Device:
    if text == "cpu":
        return CpuDevice(threads=threads)
    if text == "reference":
        return ReferenceDevice()
    if not re.fullmatch(r"[\w.]+:[\w.]+", text) or Path(text).exists():
        return SimulatedDevice(text)
    if "" not in sys.path:
        sys.path.append("")  # The author's module is usually in the current folder.
    with concerning(f"device {text}"):
        try:
            device = pkgutil.resolve_name(text)()
        except Exception as failure:
            raise as_error(failure) from failure
        if not isinstance(device, Device):
            raise BadDataError(f"it gives a {type(device).__name__}, not a Device")
    return device


def is_simulated(device: Device) -> bool:
    return isinstance(device, SimulatedDevice)


def label(device: Device) -> str:
    return f"{device.name} (simulated)" if is_simulated(device) else device.name


def rests_on_simulation(net: Net) -> bool:
    return any(is_simulated(step.device) for step in net.plan.steps)


@contextmanager
def compiled(
    path: Path,
    devices: Sequence[str] | None = None,
    *,
    threads: int | None = None,
    placement: Placement = Placement.COST,
    goal: Goal = Goal.FAST_SINGLE_ANSWER,
    signature: str | None = None,
    shapes: Sequence[str] | None = None,
) -> Iterator[Net]:
    chosen = [device_from(text, threads) for text in devices or ["cpu"]]
    require(len({device.name for device in chosen}) == len(chosen), "two of the devices have the same name")
    with Runtime(chosen) as runtime:
        with terminal.working(f"Compiling {path.name}"):
            try:
                net = runtime.compile_sync(
                    load(path, signature=signature),
                    shapes=dict(map(_named_shape, shapes)) if shapes else None,
                    placement=placement.value,
                    preference=ExecutionPreference[goal.name],
                )
            except BadDataError as error:
                error.args = (str(error).replace("CpuDevice() to the devices", "--device cpu"),)
                raise
        yield net


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, extents = text.rpartition("=")
    valid = name and re.fullmatch(r"\d+([,x]\d+)*", extents)
    require(valid, f"--shape takes an input's name and extents, such as image=1,224,224,3, not {text!r}")
    return name, tuple(map(int, re.split("[,x]", extents)))
