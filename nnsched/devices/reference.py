"""The device that runs the numpy definitions: slow, complete, and the truth for all others."""

from collections.abc import Sequence

from nnsched.devices.blocking import BlockingDevice, BlockingStep
from nnsched.devices.capabilities import PrepareOptions
from nnsched.devices.interface import Costs, DeviceType, Performance, PreparedStep, Request
from nnsched.graph.graph import Graph
from nnsched.graph.types import Kind
from nnsched.ops.reference import run_graph

_SLOW = Performance(time=30.0, power=30.0)


class ReferenceDevice(BlockingDevice):
    type = DeviceType.CPU
    costs = Costs(dict.fromkeys(Kind, _SLOW), _SLOW, _SLOW, _SLOW, launch_seconds=100e-6)
    stops_promptly = True
    needs_fixed_shapes = False

    def __init__(self) -> None:
        super().__init__("reference")

    def supports(self, graph: Graph) -> Sequence[str | None]:
        return [None] * len(graph.operations)

    def prepare(self, graph: Graph, options: PrepareOptions) -> PreparedStep:
        return _Step(self, graph)


class _Step(BlockingStep):
    def __init__(self, device: BlockingDevice, graph: Graph) -> None:
        super().__init__(device)
        self.graph = graph
        self.interpreted = tuple(operation.origin for operation in graph.operations)

    def execute(self, request: Request) -> None:
        inputs = [slot.array for slot in request.inputs]
        results = run_graph(
            self.graph, inputs, loop_timeout=request.loop_timeout, checkpoint=request.checkpoint
        )
        for slot, result in zip(request.outputs, results, strict=True):
            slot.fill(result)
