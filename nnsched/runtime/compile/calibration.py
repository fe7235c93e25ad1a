"""Measures what work really costs on a device, through nothing but the device interface."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnsched.core.errors import CancelledError, as_error
from nnsched.core.fence import Fence, all_of
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cost.prediction import weighted_amounts
from nnsched.devices.cost.work import Amounts, Rates, Work
from nnsched.devices.interface import Costs, Device, Performance, PreparedStep, Request, Slot
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.memory import pages
from nnsched.plan.support import ask
from nnsched.runtime.compile.preparation import prepare
from nnsched.runtime.compile.probes import idle_probe, work_probes

_ROUNDS = 8
"""Probes take turns, so that each has some runs outside any busy moment."""
_TURN_SECONDS = 0.003
_FEWEST_RUNS = 2
"""A turn needs a second run, since the first finds the caches cold and the threads asleep."""
_PATIENCE_SECONDS = 30.0
_STIFFNESS = 0.05
"""How firmly a class of work keeps its nominal proportion to the others, where the probes say little."""


def calibrate(devices: Iterable[Device], stop: Fence | None = None) -> dict[Device, Costs]:
    """Blocks for a few seconds for each device, which must be open. Failing `stop` ends it early."""
    measured, probes = {}, [idle_probe(1), idle_probe(512), *work_probes()]
    for device in devices:
        try:
            measured[device] = _measure(device, probes, stop or Fence())
        except Exception as failure:
            raise as_error(failure).within(f"device {device.name} failed to calibrate") from failure
    return measured


def _measure(device: Device, probes: Sequence[Graph], stop: Fence) -> Costs:
    """Where the device takes no probe for a class of work, its own claim stands."""
    taken = [probe for probe in probes if all(answer is None for answer in ask(device, probe).values())]
    seconds = _least_seconds(device, taken, stop)
    costs, (small, large) = _with_usable_figures(device.costs), probes[:2]
    if small in seconds and large in seconds:
        launch = min(seconds.values())  # The small probe's, unless that was disturbed.
        per_byte = (seconds[large] - launch) / _moved(large)
        del seconds[small], seconds[large]
        costs = replace(costs, launch_seconds=launch, transfer_seconds_per_byte=per_byte)
    if not seconds:
        return costs
    fixed = [costs.launch_seconds + _moved(probe) * costs.transfer_seconds_per_byte for probe in seconds]
    amounts = [weighted_amounts(probe, costs) for probe in seconds]
    return replace(costs, rates=fit_rates(amounts, fixed, list(seconds.values()), costs.rates))


def _with_usable_figures(costs: Costs) -> Costs:
    """Replaces figures of zero or infinity, which no rate could correct."""

    def usable(figures: Performance | None) -> Performance:
        return figures if figures and 0 < figures.time < math.inf else Performance()

    by_kind = {kind: usable(costs.by_kind.get(kind)) for kind in Kind}
    return replace(costs, by_kind=by_kind, relaxed=usable(costs.relaxed))


def _moved(probe: Graph) -> int:
    return sum(type_.nbytes for type_ in probe.types((*probe.inputs, *probe.outputs)))


def _least_seconds(device: Device, probes: Sequence[Graph], stop: Fence) -> dict[Graph, float]:
    least, steps, bench = dict.fromkeys(probes, math.inf), {}, _Bench(stop)
    try:
        for probe in probes:
            bench.checkpoint()
            steps[probe] = prepare(device, probe, ExecutionPreference.FAST_SINGLE_ANSWER)
        for probe, step in [*steps.items()] * _ROUNDS:
            least[probe] = min(least[probe], *bench.turn(probe, step))
    finally:
        bench.clear(steps.values())
    return least


class _Bench:
    """Runs one step at a time. It can walk away from a device that hangs."""

    def __init__(self, stop: Fence) -> None:
        self._stop, self._abandoned, self._last_run = stop, Fence(), all_of(())

    def checkpoint(self) -> None:
        if (error := self._stop.error) is not None:
            raise error

    def turn(self, probe: Graph, step: PreparedStep) -> Iterator[float]:
        """The seconds of each of a few runs."""
        inputs = [Slot(_ones(type_)) for type_ in probe.types(probe.inputs)]
        outputs = [Slot(_ones(type_)) for type_ in probe.types(probe.outputs)]
        runs, end = 0, time.perf_counter() + _TURN_SECONDS
        while (runs := runs + 1) <= _FEWEST_RUNS or time.perf_counter() < end:
            start = time.perf_counter()
            self._last_run = step.submit(Request(inputs, outputs, self._abandoned), ())
            self._wait()
            yield time.perf_counter() - start

    def _wait(self) -> None:
        def wake(fence: Fence) -> None:
            either.settle(fence.error)

        either = Fence()
        self._stop.add_callback(wake)
        self._last_run.add_callback(wake)
        try:
            either.wait_sync(_PATIENCE_SECONDS)
        finally:
            self._stop.remove_callback(wake)

    def clear(self, steps: Iterable[PreparedStep]) -> None:
        """Frees the steps as soon as no run is in flight."""

        def close(_: Fence) -> None:
            for step in steps:
                step.close()

        self._abandoned.fail(CancelledError("the calibration has ended"))
        self._last_run.add_callback(close)


def _ones(type_: TensorType) -> Array:
    array: Array = np.ndarray(type_.extents, type_.dtype, pages.allocate(type_.nbytes))
    array.fill(1)
    return array


def fit_rates(
    amounts: Sequence[Amounts], fixed: Sequence[float], seconds: Sequence[float], prior: Rates
) -> Rates:
    """The rates that best predict each probe's measured seconds from its work and its fixed seconds.

    Each rate is the prior times a factor common to all and one of its own. Gauss-Newton steps on their
    logarithms minimise the relative error, and keep every rate positive.
    """
    expected = np.array([[each.get(work, 0) * prior[work] for work in Work] for each in amounts])
    measured = np.array(seconds)
    overheads = np.minimum(fixed, 0.95 * measured)
    common, own = np.median(np.log((measured - overheads) / expected.sum(axis=1))), np.zeros(len(Work))
    springs = _STIFFNESS * np.eye(len(Work), len(Work) + 1)
    for _ in range(40):
        parts = expected * np.exp(common + own)
        predicted = overheads + parts.sum(axis=1)
        slopes = np.column_stack([parts, parts.sum(axis=1)]) / predicted[:, None]
        errors = np.concatenate([np.log(measured / predicted), -_STIFFNESS * own])
        change = np.clip(np.linalg.lstsq(np.vstack([slopes, springs]), errors)[0] / 2, -1, 1)
        common, own = common + change[-1], own + change[:-1]
    return {work: prior[work] * math.exp(common + each) for work, each in zip(Work, own, strict=True)}
