"""Android's placement: each operation goes to the device that claims the best figure for its type."""

from collections.abc import Iterable

from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cost.prediction import UNLISTED, performance_of
from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation, all_graphs, bodies_of
from nnsched.graph.types import Kind
from nnsched.model.delegate import forms_of
from nnsched.plan.partition import Choice, Choices, Rejection
from nnsched.plan.support import Survey, unplaceable


def cpu_among(devices: Iterable[Device]) -> Device | None:
    """The device that plays the part of NNAPI's own CPU device."""
    return next((device for device in devices if device.name == "cpu"), None)


def claim(graph: Graph, operation: Operation, device: Device, preference: ExecutionPreference) -> float:
    """The device's figure for the operation alone, relative to the CPU's."""
    performance = performance_of(graph, operation, device.costs)
    if _is_signed(graph, operation) and forms_of(graph, operation, device.feature_level):
        performance = device.costs.by_kind.get(Kind.QUINT8, UNLISTED)
    return performance.power if preference is ExecutionPreference.LOW_POWER else performance.time


def _is_signed(graph: Graph, operation: Operation) -> bool:
    return Kind.QINT8 in (type_.kind for type_ in graph.types(operation.reads[:1]))


def _figure(graph: Graph, operation: Operation, device: Device, preference: ExecutionPreference) -> float:
    bodies = bodies_of(operation)
    inner = sum(_figure(body, each, device, preference) for body in bodies for each in body.operations)
    return claim(graph, operation, device, preference) + (inner / 2 if operation.kind == "IF" else inner)


def contenders(main: Graph, survey: Survey, preference: ExecutionPreference) -> list[Device]:
    """The CPU, and the devices that win an operation in some order of the list."""
    found = {cpu_among(survey)}
    for graph in all_graphs(main):
        for operation in graph.operations:
            able = (device for device, answers in survey.items() if answers[operation] is None)
            figures = {device: _figure(graph, operation, device, preference) for device in able}
            found.update(device for device, figure in figures.items() if figure == min(figures.values()))
    return [device for device in survey if device in found]


def place_as_android(graph: Graph, survey: Survey, preference: ExecutionPreference) -> Choices:
    choices = _place(graph, survey, preference)
    cpu = cpu_among(survey)
    if all(choice.device in (cpu, None) for choice in choices.values()):  # Nothing is left to interpret for.
        whole = "the CPU won it and all else, so it runs the control flow itself"
        return {
            operation: choice if choice.device else Choice(cpu, whole, choice.rejections)
            for operation in graph.operations
            for choice in [choices[operation]]
        }
    return choices


def _place(graph: Graph, survey: Survey, preference: ExecutionPreference) -> dict[Operation, Choice]:
    choices = {}
    for operation in graph.operations:
        choices[operation] = _choose(graph, operation, survey, preference)
        if choices[operation].device is None:
            for body in bodies_of(operation):
                choices.update(_place(body, survey, preference))
    return choices


def _choose(graph: Graph, operation: Operation, survey: Survey, preference: ExecutionPreference) -> Choice:
    cpu = cpu_among(survey)
    refusals = {device: answers[operation] for device, answers in survey.items()}
    unsized = bool(operation.subgraphs) and _has_unknown_sizes(graph, operation)
    if unsized:
        only_cpu = "control flow over tensors of unknown size runs on the CPU"
        refusals = {device: why if device is cpu else why or only_cpu for device, why in refusals.items()}
    figures = {
        device: _figure(graph, operation, device, preference) for device in survey if refusals[device] is None
    }
    if not figures:
        raise unplaceable(operation, refusals)
    best = min(figures, key=lambda device: (figures[device], device is not cpu))
    unit = "power" if preference is ExecutionPreference.LOW_POWER else "time"

    def rejection(device: Device) -> Rejection:
        if (refusal := refusals[device]) is not None:
            return Rejection(device, True, refusal)
        if figures[device] == figures[best]:
            winner = "the CPU" if best is cpu else "the earlier device"
            return Rejection(device, False, f"it ties with {best.name}, and ties go to {winner}")
        comparison = f"it claims {unit} {figures[device]:g}, against {figures[best]:g} on {best.name}"
        return Rejection(device, False, comparison)

    rejections = tuple(rejection(device) for device in survey if device is not best)
    if best is cpu and operation.subgraphs and not unsized:
        return Choice(None, "the CPU won it, so the runtime interprets it and places its bodies", rejections)
    if len(figures) == 1:
        return Choice(best, "no other device takes it", rejections)
    return Choice(best, f"it claims the lowest {unit}, {figures[best]:g}", rejections)


def _has_unknown_sizes(graph: Graph, operation: Operation) -> bool:
    types = [*graph.types((*operation.reads, *operation.outputs))]
    for body in bodies_of(operation):
        types += body.types((*body.inputs, *body.outputs))
    return not all(type_.is_static for type_ in types)
