"""The placement that minimises predicted time, launches and transfers included."""

import itertools
from collections.abc import Mapping, Sequence

from nnsched.core.errors import BadDataError
from nnsched.core.levels import FeatureLevel
from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation
from nnsched.plan.bodies import bodies_of
from nnsched.plan.plan import Choice, Choices, Rejection
from nnsched.plan.support import Survey, unplaceable
from nnsched.plan.timing import Timing, bytes_of

_Options = Mapping[Device | None, float]
"""The seconds that one operation takes in each place where it can run."""


def in_canonical_order(devices: Sequence[Device]) -> list[Device]:
    """An order that does not depend on how the caller listed them, with the CPU first."""
    return sorted(devices, key=lambda device: (device.name != "cpu", device.name, repr(device.costs)))


def place_by_cost(graph: Graph, survey: Survey, timing: Timing) -> Choices:
    """The best of: each device alone, the cheapest path through the operations, and each at its fastest."""
    devices = in_canonical_order(list(survey))
    refusals, options, inner = {}, {}, {}
    for operation in graph.operations:
        refusals[operation] = {
            device: _refusal(graph, operation, device, survey[device][operation]) for device in devices
        }
        able = (device for device, refusal in refusals[operation].items() if refusal is None)
        seconds: dict[Device | None, float] = {each: timing.compute(graph, operation, each) for each in able}
        if operation.subgraphs:
            try:
                inner[operation] = _place_bodies(operation, survey, timing)
                seconds[None] = timing.interpret(operation, homes_of(inner[operation]))
            except BadDataError:
                if not seconds:  # Otherwise a device takes whole what none takes in parts.
                    raise
        if not seconds:
            raise unplaceable(operation, refusals[operation])
        options[operation] = seconds
    candidates: list[Sequence[Device | None]] = [
        *([device] * len(options) for device in devices if all(device in each for each in options.values())),
        _cheapest_path(graph, list(options.values())),
        [min(each, key=each.__getitem__) for each in options.values()],
    ]
    within = {operation: home for each in inner.values() for operation, home in homes_of(each).items()}
    distinct = list(dict.fromkeys(tuple(each) for each in candidates))
    best = distinct[0]
    if len(distinct) > 1:
        best = min(
            distinct, key=lambda each: timing.finish(graph, within | dict(zip(options, each, strict=True)))
        )
    choices: dict[Operation, Choice] = {}
    for operation, home in zip(graph.operations, best, strict=True):
        choices[operation] = _explained(home, options[operation], refusals[operation])
        if home is None:
            choices.update(inner[operation])
    return choices


def homes_of(choices: Choices) -> dict[Operation, Device | None]:
    return {operation: choice.device for operation, choice in choices.items()}


def _place_bodies(operation: Operation, survey: Survey, timing: Timing) -> Choices:
    placed = (place_by_cost(body, survey, timing) for body in bodies_of(operation))
    return {inner: choice for each in placed for inner, choice in each.items()}


def _refusal(graph: Graph, operation: Operation, device: Device, answer: str | None) -> str | None:
    sized = all(type_.is_static for type_ in graph.types(operation.outputs))
    if answer is None and not sized and device.feature_level < FeatureLevel.HIDL_1_2:
        return (
            f"an output of unknown size needs feature level 29, and the device has {device.feature_level:d}"
        )
    return answer


def _cheapest_path(graph: Graph, options: Sequence[_Options]) -> list[Device | None]:
    """Takes the operations as a chain, in which a change of device costs a launch and moves what is live."""
    live = _live_bytes(graph)
    totals: dict[Device | None, float] = {None: 0.0}
    came_from: list[dict[Device | None, Device | None]] = []
    for seconds, moved in zip(options, live, strict=False):
        arrivals = {
            home: {last: total + _handover(last, home, moved) for last, total in totals.items()}
            for home in seconds
        }
        came_from.append({home: min(each, key=each.__getitem__) for home, each in arrivals.items()})
        totals = {home: min(each.values()) + seconds[home] for home, each in arrivals.items()}
    path = [min(totals, key=lambda last: totals[last] + _handover(last, None, live[-1]))]
    for previous in reversed(came_from):
        path.append(previous[path[-1]])
    return path[-2::-1] if came_from else []


def _handover(source: Device | None, target: Device | None, moved: int) -> float:
    if source is target:
        return 0.0
    per_byte = sum(device.costs.transfer_seconds_per_byte for device in (source, target) if device)
    return moved * per_byte + (target.costs.launch_seconds if target else 0.0)


def _live_bytes(graph: Graph) -> list[int]:
    """Before each operation, and after the last."""
    end = len(graph.operations)
    born = dict.fromkeys(graph.inputs, 0)
    born |= {index: at + 1 for at, operation in enumerate(graph.operations) for index in operation.outputs}
    last_read = {index: at for at, operation in enumerate(graph.operations) for index in operation.reads}
    last_read |= dict.fromkeys(graph.outputs, end)
    changes = [0] * (end + 2)
    for index in born.keys() & last_read.keys():
        size = bytes_of(graph.tensors[index].type)
        changes[born[index]] += size
        changes[last_read[index] + 1] -= size
    return list(itertools.accumulate(changes[:-1]))


def _explained(home: Device | None, seconds: _Options, refusals: Mapping[Device, str | None]) -> Choice:
    def rejection(device: Device) -> Rejection:
        if (refusal := refusals[device]) is not None:
            return Rejection(device, True, refusal)
        times = f"{seconds[device] * 1e6:.3g} µs, against {seconds[home] * 1e6:.3g} µs"
        if seconds[device] < seconds[home]:
            return Rejection(device, False, f"it would take {times}, but launches and transfers cost more")
        return Rejection(device, False, f"it would take {times}")

    if home is None:
        reason = "the runtime interprets it, so that its bodies can be placed"
    elif len(seconds) == 1:
        reason = "no other device takes it"
    elif seconds[home] == min(seconds.values()):
        reason = "it is predicted to be fastest there"
    else:
        reason = "the whole model is predicted to finish sooner with it there"
    return Choice(home, reason, tuple(rejection(device) for device in refusals if device is not home))
