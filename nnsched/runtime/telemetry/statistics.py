"""Counts of what a runtime has done."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Literal

from nnsched.core.errors import CancelledError, DeadlineError, Error

DeviceState = Literal["well", "failing", "hung", "dead"]


@dataclass(frozen=True, slots=True)
class DeviceStatistics:
    requests: int
    """How many runs of steps it has been handed."""
    failures: int
    fallbacks: int
    """How many runs of its steps went to other devices."""
    in_flight: int
    busy_seconds: float
    """The time in which it was at work on at least one request that has since returned."""
    state: DeviceState


@dataclass(frozen=True, slots=True)
class ModelStatistics:
    """Each run that has ended is in just one of the first four counts."""

    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    missed_deadlines: int = 0
    in_flight: int = 0
    waiting: int = 0
    """How many runs wait for room in a full queue."""
    fallbacks: int = 0
    batches: int = 0
    """How many batches were computed, each in place of several runs."""
    merged_runs: int = 0
    total_latency: float = 0.0
    """Seconds from the call to the result, over the runs that succeeded."""
    worst_latency: float = 0.0

    def __add__(self, other: "ModelStatistics") -> "ModelStatistics":
        sums = {name: value + getattr(other, name) for name, value in asdict(self).items()}
        sums["worst_latency"] = max(self.worst_latency, other.worst_latency)
        return ModelStatistics(**sums)


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot, by name. Nets of one name count together, closed ones included."""

    models: Mapping[str, ModelStatistics]
    devices: Mapping[str, DeviceStatistics]


class Counters:
    """The live counts of one net. They need no lock, since CPython does not switch threads within `+=`."""

    def __init__(self, fallbacks: int) -> None:
        self.fallbacks = fallbacks
        self.succeeded = self.failed = self.cancelled = self.missed_deadlines = 0
        self.batches = self.merged_runs = 0
        self.total_latency = self.worst_latency = 0.0

    def count(self, error: Error | None, seconds: float, fallbacks: int = 0) -> None:
        self.fallbacks += fallbacks
        if error is None:
            self.succeeded += 1
            self.total_latency += seconds
            if seconds > self.worst_latency:
                self.worst_latency = seconds
        elif isinstance(error, CancelledError):
            self.cancelled += 1
        elif isinstance(error, DeadlineError):
            self.missed_deadlines += 1
        else:
            self.failed += 1

    def snapshot(self, in_flight: int, waiting: int) -> ModelStatistics:
        return ModelStatistics(in_flight=in_flight, waiting=waiting, **vars(self))
