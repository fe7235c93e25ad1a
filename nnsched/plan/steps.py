"""Cuts a graph whose operations have been placed into a graph of steps."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation, bodies_of
from nnsched.ops.inference import with_shapes
from nnsched.plan.order import Group, group
from nnsched.plan.partition import Choices, ControlFlow, Partition, Stage, Step

Schedule = Mapping[Graph, Sequence[Group]]
"""The stages of the main graph and of each interpreted body. Each comes after those that it reads."""


@dataclass(frozen=True, slots=True)
class Cut:
    """A stage in outline, which is enough to predict its time."""

    device: Device | None
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    after: tuple[int, ...]


def in_queue_order(graph: Graph, choices: Choices, devices: Sequence[Device]) -> Schedule:
    """The steps that Android makes of these choices."""
    groups = group(graph, {each: choices[each].device for each in graph.operations}, devices)
    schedule: dict[Graph, Sequence[Group]] = {graph: groups}
    for device, operations in groups:
        for body in () if device else bodies_of(operations[0]):
            schedule |= in_queue_order(body, choices, devices)
    return schedule


def cut(graph: Graph, groups: Sequence[Group]) -> list[Cut]:
    writers = {index: at for at, (_, each) in enumerate(groups) for op in each for index in op.outputs}
    results = set(graph.outputs)
    foreign = [
        [index for index in dict.fromkeys(i for op in each for i in op.reads) if writers.get(index) != at]
        for at, (_, each) in enumerate(groups)
    ]
    shared = {index for reads in foreign for index in reads} - results
    cuts = []
    for (device, operations), reads in zip(groups, foreign, strict=True):
        inputs = [index for index in reads if graph.tensors[index].value is None]
        inputs.sort(key=lambda index: 0 if index not in writers else 2 if index in results else 1)
        written = [index for operation in operations for index in operation.outputs]
        outputs = [index for index in written if index in results] + sorted(shared.intersection(written))
        after = tuple(sorted({writers[index] for index in inputs if index in writers}))
        # A device cannot be given a graph without outputs, even if nothing wants them.
        cuts.append(Cut(device, operations, tuple(inputs), tuple(outputs) or operations[-1].outputs, after))
    return cuts


def partition(graph: Graph, schedule: Schedule) -> Partition:
    """If one device has the whole graph in one step, that step is the graph as it stands."""
    if len(groups := schedule[graph]) == 1 and (device := groups[0][0]):
        written = {index for operation in graph.operations for index in operation.outputs}
        outputs = tuple(index for index in dict.fromkeys(graph.outputs) if index in written)
        if outputs:
            whole = replace(graph, outputs=outputs)
            return Partition(graph, (Step(0, device, graph.operations, graph.inputs, outputs, (), whole),))
    return _compound(graph, schedule, itertools.count())


def _compound(graph: Graph, schedule: Schedule, indices: Iterator[int]) -> Partition:
    positions = {operation: at for at, operation in enumerate(graph.operations)}
    samples = [with_shapes(graph, shapes) for shapes in graph.likely_shapes]

    def stage(each: Cut) -> Stage:
        if each.device is None:
            (operation,) = each.operations
            bodies = tuple(_compound(body, schedule, indices) for body in bodies_of(operation))
            return ControlFlow(operation, operation.reads, operation.outputs, each.after, bodies)
        # The model's own order keeps fewer tensors live than that of the queues, which is breadth first.
        own = graph.extract(sorted(each.operations, key=positions.__getitem__), each.inputs, each.outputs)
        likely = (tuple(type_.shape for type_ in sample.types(each.inputs)) for sample in samples)
        own = replace(own, likely_shapes=tuple(dict.fromkeys(likely)))
        return Step(next(indices), each.device, each.operations, each.inputs, each.outputs, each.after, own)

    return Partition(graph, tuple(map(stage, cut(graph, schedule[graph]))))
