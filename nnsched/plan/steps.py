"""Cuts a graph whose operations have been placed into a graph of steps."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation
from nnsched.plan.bodies import bodies_of
from nnsched.plan.order import group
from nnsched.plan.plan import ControlFlow, Partition, Stage, Step

Homes = Mapping[Operation, Device | None]
"""The device of each operation, or None for an IF or WHILE that is interpreted."""


@dataclass(frozen=True, slots=True)
class Cut:
    """A stage in outline, which is enough to predict its time."""

    device: Device | None
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    after: tuple[int, ...]


def cut(graph: Graph, homes: Homes, devices: Sequence[Device]) -> list[Cut]:
    groups = group(graph, homes, devices)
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


def partition(graph: Graph, homes: Homes, devices: Sequence[Device]) -> Partition:
    """If one device has the whole graph, the only step is that graph as it stands."""
    used = {homes[operation] for operation in graph.operations}
    if len(used) == 1 and (device := used.pop()):
        written = {index for operation in graph.operations for index in operation.outputs}
        outputs = tuple(index for index in dict.fromkeys(graph.outputs) if index in written)
        if outputs:
            whole = replace(graph, outputs=outputs)
            return Partition(graph, (Step(0, device, graph.operations, graph.inputs, outputs, (), whole),))
    return _compound(graph, homes, devices, itertools.count())


def _compound(graph: Graph, homes: Homes, devices: Sequence[Device], indices: Iterator[int]) -> Partition:
    positions = {operation: at for at, operation in enumerate(graph.operations)}

    def stage(each: Cut) -> Stage:
        if each.device is None:
            (operation,) = each.operations
            bodies = tuple(_compound(body, homes, devices, indices) for body in bodies_of(operation))
            return ControlFlow(operation, operation.reads, operation.outputs, each.after, bodies)
        # The model's own order keeps fewer tensors live than that of the queues, which is breadth first.
        own = graph.extract(sorted(each.operations, key=positions.__getitem__), each.inputs, each.outputs)
        return Step(next(indices), each.device, each.operations, each.inputs, each.outputs, each.after, own)

    return Partition(graph, tuple(map(stage, cut(graph, homes, devices))))
