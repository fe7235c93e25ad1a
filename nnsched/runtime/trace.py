"""A record of when runs queued, waited for fences and computed. Times are `time.monotonic()` values."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnsched.core.errors import FileError, reason_for, require
from nnsched.core.fence import Fence, all_of
from nnsched.core.policy import Priority
from nnsched.plan.plan import Partition, Stage, Step


@dataclass(eq=False, slots=True)
class StepRecord:
    """One try of a step on a device."""

    step: int
    device: str
    submitted: float
    ready: float | None = None
    """When the fences that it was given had signalled."""
    started: float | None = None
    """None if it never began, or if the device does not tell."""
    ended: float | None = None
    error: str | None = None
    hardware_seconds: float | None = None


@dataclass(eq=False, slots=True)
class RunRecord:
    model: str
    priority: Priority
    called: float
    admitted: float | None = None
    """When its net's queue let it in."""
    ready: float | None = None
    """When the fences that it was to wait for had signalled."""
    ended: float | None = None
    error: str | None = None
    after: list["RunRecord"] = field(default_factory=list)
    """The traced runs that it waited for."""
    steps: list[StepRecord] = field(default_factory=list)
    sources: Mapping[int, Sequence[int]] = field(default_factory=dict, repr=False)
    """For each step of the plan, those whose results it waits for."""


class Trace:
    """Give it to any runs as `trace=`."""

    def __init__(self) -> None:
        self.runs: list[RunRecord] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file that Perfetto opens. Runs may still be in flight."""
        from nnsched.runtime.perfetto import trace_events

        require(isinstance(path, str | os.PathLike), f"a trace is saved to a path, not to {path!r}")
        try:
            Path(path).write_text(json.dumps(trace_events(list(self.runs), time.monotonic())))
        except (OSError, ValueError) as failure:
            raise FileError(f"{path}: cannot write it: {reason_for(failure)}") from failure


def sources_of(partition: Partition, entry: Sequence[int] = ()) -> dict[int, Sequence[int]]:
    """The first steps inside an IF or WHILE wait for `entry`, and what follows it waits for the last."""
    sources: dict[int, Sequence[int]] = {}
    for stage in partition.stages:
        earlier = [index for at in stage.after for index in _last_steps(partition.stages[at])] or entry
        if isinstance(stage, Step):
            sources[stage.index] = earlier
        else:
            for body in stage.bodies:
                sources |= sources_of(body, earlier)
    return sources


def _last_steps(stage: Stage) -> Iterator[int]:
    if isinstance(stage, Step):
        yield stage.index
        return
    for body in stage.bodies:
        followed = {at for each in body.stages for at in each.after}
        for at, each in enumerate(body.stages):
            yield from () if at in followed else _last_steps(each)


def stamp(record: RunRecord | StepRecord, moment: str, fences: Sequence[Fence]) -> None:
    """Sets that field to the time at which the fences have all succeeded."""

    def arrive(joined: Fence) -> None:
        if joined.error is None:
            setattr(record, moment, time.monotonic())

    all_of(fences).add_callback(arrive)
