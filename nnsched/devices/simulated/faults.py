"""What can be made to go wrong with a simulated device, and when."""

import itertools
import random
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnsched.core.errors import Error, ResultCode, require
from nnsched.core.numbers import make_fields_plain
from nnsched.devices.interface import Request
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array
from nnsched.ops.reference import outputs_of, run_operation
from nnsched.ops.registry import signatures
from nnsched.ops.signature import Environment

Phase = Literal["query", "prepare", "run"]
TRIGGERS = ("fail_query", "fail_prepare", "fail_run", "hang_query", "hang_prepare", "hang_run", "die")


@dataclass(frozen=True, slots=True, kw_only=True)
class When:
    """Spares the first `after` calls, then strikes each of the next `calls` with some probability."""

    after: int = 0
    calls: int | None = None
    """None for all that follow."""
    probability: float = 1.0

    def __post_init__(self) -> None:
        make_fields_plain(self, "after", "calls", "probability")
        require(_is_count(self.after), f"after must be a number of calls, not {self.after!r}")
        require(self.calls is None or _is_count(self.calls), f"calls must be a count, not {self.calls!r}")
        valid = _is_between(self.probability, 0, 1)
        require(valid, f"probability must be from 0 to 1, not {self.probability!r}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Faults:
    """A fault that is True strikes every call."""

    fail_query: When | bool = False
    fail_prepare: When | bool = False
    fail_run: When | bool = False
    hang_query: When | bool = False
    hang_prepare: When | bool = False
    hang_run: When | bool = False
    hang_seconds: float | None = None
    """None for until the device is given other faults, or is closed."""
    die: When | bool = False
    """Counts calls of all three kinds. Steps that were prepared before a death stay dead."""
    claim_everything: bool = False
    """It says yes to operations that it then cannot prepare."""
    slowdown: float = 1.0
    """How many times longer it takes than it claims."""
    corrupt: str | int | None = None
    """The kind of operation whose results are wrong, or its index in the user's file."""
    seed: int = 0

    def __post_init__(self) -> None:
        make_fields_plain(self, "hang_seconds", "slowdown", "corrupt", "seed")
        for name in TRIGGERS:
            when = getattr(self, name)
            require(isinstance(when, When | bool), f"{name} must be true, false or say when, not {when!r}")
        valid = self.hang_seconds is None or _is_between(self.hang_seconds, 0, 1e6)
        require(valid, f"hang_seconds must be from 0 to a million, not {self.hang_seconds!r}")
        require(isinstance(self.claim_everything, bool), "claim_everything must be true or false")
        valid = _is_between(self.slowdown, 0, 1e6)
        require(valid, f"slowdown must be from 0 to a million, not {self.slowdown!r}")
        valid = self.corrupt is None or _is_count(self.corrupt) or str(self.corrupt).upper() in signatures()
        require(valid, f"corrupt must be an operation's kind or index, not {self.corrupt!r}")
        require(_is_count(self.seed), f"seed must be a whole number from 0, not {self.seed!r}")

    @property
    def hangs(self) -> bool:
        return bool(self.hang_query or self.hang_prepare or self.hang_run)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high


class FaultInjector:
    """Plays out one `Faults`. Each fault has its own count and dice, so that one does not shift another."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self._calls: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._dice = {name: random.Random(f"{faults.seed} {name}") for name in TRIGGERS}
        self._dismissed = threading.Event()

    def strikes(self, name: str) -> bool:
        when: When | bool = getattr(self.faults, name)
        if isinstance(when, bool):
            return when
        call = next(self._calls[name]) - when.after
        due = call >= 0 and (when.calls is None or call < when.calls)
        return due and self._dice[name].random() < when.probability

    def hang(self, phase: Phase) -> bool:
        """Blocks if it is time to, and says whether it did."""
        if struck := self.strikes(f"hang_{phase}"):
            self._dismissed.wait(self.faults.hang_seconds)
        return struck

    def dismiss(self) -> None:
        """Ends its hangs."""
        self._dismissed.set()


def dead(message: str) -> Error:
    return Error(message, ResultCode.DEAD_OBJECT)


def contains(graph: Graph, victim: str | int) -> bool:
    inner = (sub for each in graph.operations for sub in each.subgraphs)
    found = any(_names(victim, each.kind, each.origin.index) for each in graph.operations)
    return found or any(contains(sub, victim) for sub in inner)


def run_corrupted(graph: Graph, victim: str | int, request: Request) -> None:
    """Computes by the reference, since fused kernels leave no place to come between two operations."""

    def run(graph: Graph, inputs: Sequence[Array | None]) -> list[Array]:
        values = dict(zip(graph.inputs, inputs, strict=True))
        for operation in graph.operations:
            request.checkpoint()
            results = run_operation(graph, operation, values, Environment(run, request.loop_timeout))
            if _names(victim, operation.kind, operation.origin.index):
                results = [_wrong(result) for result in results]
            values.update(zip(operation.outputs, results, strict=True))
        return outputs_of(graph, values)

    results = run(graph, [slot.array for slot in request.inputs])
    for slot, result in zip(request.outputs, results, strict=True):
        slot.fill(result)


def _names(victim: str | int, kind: str, index: int) -> bool:
    return victim.upper() == kind if isinstance(victim, str) else victim == index


def _wrong(array: Array) -> Array:
    """Every element is off by more than rounding could explain."""
    if array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return np.asarray(array + 1 + np.abs(array) / 2)
    return np.asarray(~array if array.dtype.kind == "b" else array ^ 64)
