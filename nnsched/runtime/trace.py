"""A record of when runs queued, waited for fences and computed. Times are `time.monotonic()` values."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnsched.core.errors import FileError, require
from nnsched.core.fence import Fence, all_of
from nnsched.core.policy import Priority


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
        except OSError as failure:
            raise FileError(f"{path}: cannot write it: {failure.strerror}") from failure


def stamp(record: RunRecord | StepRecord, moment: str, fences: Sequence[Fence]) -> None:
    """Sets that field to the time at which the fences have all succeeded."""

    def arrive(joined: Fence) -> None:
        if joined.error is None:
            setattr(record, moment, time.monotonic())

    all_of(fences).add_callback(arrive)
