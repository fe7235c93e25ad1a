"""Predicts a run of a schedule: when each step starts and ends, and what the whole takes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cost.prediction import repeats
from nnsched.devices.interface import Device, may_hold
from nnsched.graph.graph import Graph, Operation, bodies_of
from nnsched.plan.partition import Partition, Stage, Step
from nnsched.plan.prices import Prices, bytes_of
from nnsched.plan.steps import Cut, Schedule, cut

_SECONDS_TO_INTERPRET = 50e-6


class Span(NamedTuple):
    start: float
    seconds: float
    moved_bytes: int
    moving_seconds: float


@dataclass(frozen=True, slots=True)
class Forecast:
    seconds: float
    energy: float
    busy: Mapping[Device | None, float]
    """The seconds for which each device works."""
    spans: Sequence[Span] = ()
    """One for each stage."""

    def cost(self, preference: ExecutionPreference) -> float:
        """What the cost placement minimises."""
        if preference is ExecutionPreference.LOW_POWER:
            return self.energy
        if preference is ExecutionPreference.SUSTAINED_SPEED:
            return max(self.busy.values(), default=0.0)
        return self.seconds


def forecast(graph: Graph, schedule: Schedule, prices: Prices) -> Forecast:
    """Each stage starts once its inputs exist and its device is free."""
    free_at, busy = defaultdict[Device | None, float](float), defaultdict[Device | None, float](float)
    spans: list[Span] = []
    energy = 0.0
    stages = cut(graph, schedule[graph])
    for each, moved in zip(stages, _moved_bytes(graph, stages), strict=True):
        if each.device is None:
            own = interpreted(each.operations[0], schedule, prices)
        else:
            own = _step(graph, each, each.device, moved, prices)
        start = max([free_at[each.device], *(spans[at].start + spans[at].seconds for at in each.after)])
        spans.append(own.spans[0]._replace(start=start))
        free_at[each.device] = start + own.seconds
        energy += own.energy
        for device, seconds in own.busy.items():
            busy[device] += seconds
    return Forecast(max(free_at.values(), default=0.0), energy, busy, spans)


def interpreted(operation: Operation, schedule: Schedule, prices: Prices) -> Forecast:
    """An IF or WHILE whose bodies are in the schedule."""
    times, bodies = repeats(operation), [forecast(body, schedule, prices) for body in bodies_of(operation)]
    own = times * len(bodies) * _SECONDS_TO_INTERPRET
    busy = defaultdict[Device | None, float](float, {None: own})
    for body in bodies:
        for device, seconds in body.busy.items():
            busy[device] += times * seconds
    seconds = own + times * sum(body.seconds for body in bodies)
    return Forecast(
        seconds, own + times * sum(body.energy for body in bodies), busy, [Span(0, seconds, 0, 0)]
    )


def keeps_tensors(device: Device | None) -> bool:
    """Whether the runtime leaves a temporary on the device between two of its steps."""
    return device is not None and device.keeps_tensors and may_hold(device)


def _moved_bytes(graph: Graph, stages: Sequence[Cut]) -> Iterator[int]:
    """For each stage. A temporary that its writer keeps comes to the host only if another reads it."""
    written = ((at, each.device) for each in stages if keeps_tensors(each.device) for at in each.outputs)
    keepers = {at: device for at, device in written if graph.tensors[at].type.is_static}
    keepers = {at: device for at, device in keepers.items() if at not in graph.outputs}
    uploads = [
        [at for at in each.inputs if not each.device or keepers.get(at) is not each.device] for each in stages
    ]
    wanted = {at for indices in uploads for at in indices}
    for each, indices in zip(stages, uploads, strict=True):
        downloads = (at for at in each.outputs if at in wanted or at not in keepers)
        yield sum(map(bytes_of, graph.types((*indices, *downloads))))


def _step(graph: Graph, step: Cut, device: Device, moved: int, prices: Prices) -> Forecast:
    """A launch or a transfer takes as much energy as the CPU does in that time."""
    costs, quotes, members = prices.costs(device), prices.quotes(graph, device), set(step.operations)
    moving = moved * costs.transfer_seconds_per_byte
    seconds = energy = costs.launch_seconds + moving
    for alone, host, fused in map(quotes.__getitem__, step.operations):
        price = fused if host in members else alone
        seconds, energy = seconds + price.seconds, energy + price.energy
    return Forecast(seconds, energy, {device: seconds}, [Span(0, seconds, moved, moving)])


def with_predictions(
    partition: Partition, schedule: Schedule, prices: Prices, origin: float = 0
) -> Partition:
    def predicted(stage: Stage, span: Span) -> Stage:
        start = origin + span.start
        if isinstance(stage, Step):
            stage = replace(stage, transfer_bytes=span.moved_bytes, transfer_seconds=span.moving_seconds)
            return replace(stage, predicted_start=start, predicted_seconds=span.seconds)
        first = with_predictions(stage.bodies[0], schedule, prices, start)
        if stage.operation.kind == "WHILE":  # The body follows the condition.
            start += forecast(first.graph, schedule, prices).seconds
        return replace(stage, bodies=(first, with_predictions(stage.bodies[1], schedule, prices, start)))

    spans = forecast(partition.graph, schedule, prices).spans
    return replace(partition, stages=tuple(map(predicted, partition.stages, spans)))
