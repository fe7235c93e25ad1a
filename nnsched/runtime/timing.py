"""NNAPI's four durations of a run."""

from collections.abc import Sequence
from typing import NamedTuple

from nnsched.runtime.trace import StepRecord


class Timing(NamedTuple):
    """In seconds. All are None unless every step ran on a device that measures."""

    on_hardware: float | None = None
    in_driver: float | None = None
    """From when a device was first handed a step until the last one returned."""
    fenced_on_hardware: float | None = None
    fenced_in_driver: float | None = None
    """Likewise, but without the time for which the device waited for the run's fences."""


def timing_of(tries: Sequence[StepRecord]) -> Timing:
    steps = [step for step in tries if step.error is None]
    measured = [step.hardware_seconds for step in steps if step.hardware_seconds is not None]
    if not steps or len(measured) < len(steps):
        return Timing()
    hardware, end = sum(measured), max(step.ended or 0.0 for step in steps)
    # A device that knows the fences as its own may have begun before they signalled.
    fenced = max(end - min(step.ready or step.submitted for step in steps), hardware)
    return Timing(hardware, max(end - min(step.submitted for step in steps), fenced), hardware, fenced)
