"""Predicts how long a placed graph takes, from the size of its operations and what devices claim."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import TensorType
from nnsched.ops.calls import work
from nnsched.plan.android import claim
from nnsched.plan.bodies import all_graphs, bodies_of
from nnsched.plan.plan import Partition, Stage, Step
from nnsched.plan.steps import Homes, cut

_SECONDS_PER_UNIT = 5e-11
"""One multiply-add on the CPU."""
_SECONDS_PER_OPERATION = 2e-7
_SECONDS_TO_INTERPRET = 50e-6
_ITERATIONS = 10
_UNKNOWN_SIZE = 4096
"""Stands for work or bytes that only a run will tell."""
_WORST_CLAIM = 1e6
"""Keeps sums finite, so that plans can still be compared when a device lists no figure for a type."""


def bytes_of(type_: TensorType) -> int:
    return type_.nbytes if type_.is_static else _UNKNOWN_SIZE


class Timing:
    """Under the low-power preference, its seconds are weighted by the power that devices claim."""

    def __init__(self, main: Graph, devices: Sequence[Device], preference: ExecutionPreference) -> None:
        self._devices, self._preference = devices, preference
        self._on_cpu = {
            operation: _SECONDS_PER_OPERATION
            + _SECONDS_PER_UNIT * (_UNKNOWN_SIZE if units is None else units)
            for graph in all_graphs(main)
            for operation in graph.operations
            for units in [0 if operation.subgraphs else work(graph, operation)]
        }

    def compute(self, graph: Graph, operation: Operation, device: Device) -> float:
        own = self._on_cpu[operation] * min(claim(graph, operation, device, self._preference), _WORST_CLAIM)
        bodies = bodies_of(operation)
        inner = (self.compute(body, each, device) for body in bodies for each in body.operations)
        return own + _repeated(operation, inner)

    def interpret(self, operation: Operation, homes: Homes) -> float:
        bodies = (_SECONDS_TO_INTERPRET + self.finish(body, homes) for body in bodies_of(operation))
        return _repeated(operation, bodies)

    def annotated(self, partition: Partition, homes: Homes, origin: float = 0.0) -> Partition:
        graph, free_at = partition.graph, dict[Device | None, float]()
        stages: list[Stage] = []
        ends: list[float] = []
        for stage in partition.stages:
            device = stage.device if isinstance(stage, Step) else None
            start = max([free_at.get(device, origin), *(ends[at] for at in stage.after)])
            if isinstance(stage, Step):
                costs = stage.device.costs
                moved = sum(map(bytes_of, graph.types((*stage.inputs, *stage.outputs))))
                moving = moved * costs.transfer_seconds_per_byte
                seconds = costs.launch_seconds + moving
                seconds += sum(self.compute(graph, each, stage.device) for each in stage.operations)
                stage = replace(stage, predicted_start=start, predicted_seconds=seconds)
                stage = replace(stage, transfer_bytes=moved, transfer_seconds=moving)
            else:
                seconds = self.interpret(stage.operation, homes)
                stage = replace(
                    stage, bodies=tuple(self.annotated(each, homes, start) for each in stage.bodies)
                )
            stages.append(stage)
            ends.append(start + seconds)
            free_at[device] = ends[-1]
        return replace(partition, stages=tuple(stages))

    def finish(self, graph: Graph, homes: Homes) -> float:
        """Each step starts once its inputs exist and its device is free, and pays a launch and transfers."""
        free_at: dict[Device | None, float] = {}
        ends: list[float] = []
        for each in cut(graph, homes, self._devices):
            if (device := each.device) is None:
                seconds = self.interpret(each.operations[0], homes)
            else:
                moved = sum(map(bytes_of, graph.types((*each.inputs, *each.outputs))))
                seconds = device.costs.launch_seconds + moved * device.costs.transfer_seconds_per_byte
                seconds += sum(self.compute(graph, operation, device) for operation in each.operations)
            ends.append(max([free_at.get(device, 0.0), *(ends[at] for at in each.after)]) + seconds)
            free_at[device] = ends[-1]
        return max(ends, default=0.0)


def _repeated(operation: Operation, bodies: Iterable[float]) -> float:
    return sum(bodies) * (0.5 if operation.kind == "IF" else _ITERATIONS)
