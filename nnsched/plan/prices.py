"""What each operation costs on each device, in time and in energy."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from nnsched.devices.capabilities import Capability
from nnsched.devices.cost.prediction import performance_of, repeats, seconds_for
from nnsched.devices.cost.workload import workloads
from nnsched.devices.interface import Costs, Device
from nnsched.devices.weights import constant_weights
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import TensorType
from nnsched.model.delegate import offer

_UNKNOWN_BYTES = 4096
"""Stands for a size that only a run will tell."""
_WORST_CLAIM = 1e6
"""Keeps sums finite, so that plans can still be compared when a device lists no figure for a type."""


class Price(NamedTuple):
    seconds: float = 0.0
    energy: float = 0.0
    """In seconds of the CPU at work."""

    def plus(self, other: "Price", times: float = 1.0) -> "Price":
        return Price(self.seconds + times * other.seconds, self.energy + times * other.energy)


class Quote(NamedTuple):
    alone: Price
    host: Operation | None
    fused: Price
    """In one step with its host."""


def bytes_of(type_: TensorType) -> int:
    return type_.nbytes if type_.is_static else _UNKNOWN_BYTES


class Prices:
    """What was measured for a device counts before what it claims."""

    def __init__(self, measured: Mapping[Device, Costs]) -> None:
        self._measured, self._workloads = measured, cache(workloads)
        self.quotes = cache(self._quotes)

    def costs(self, device: Device) -> Costs:
        return self._measured.get(device, device.costs)

    def _quotes(self, graph: Graph, device: Device) -> Mapping[Operation, Quote]:
        offered, quotes = offer(graph, device.feature_level), {}
        for operation in graph.operations:
            (alone, host, fused), *others = (
                self._quote(offered.graph, part, device) for part in offered.parts.get(operation, [operation])
            )
            rest = [(each.alone, 1.0) for each in others]
            for body in operation.subgraphs:
                rest += ((each.fused, repeats(operation)) for each in self.quotes(body, device).values())
            for price, times in rest:
                alone, fused = alone.plus(price, times), fused.plus(price, times)
            quotes[operation] = Quote(alone, host, fused)
        return quotes

    def _quote(self, graph: Graph, operation: Operation, device: Device) -> Quote:
        costs, workload = self.costs(device), self._workloads(graph)[operation]
        figures = performance_of(graph, operation, costs)
        per_second = Price(min(figures.time, _WORST_CLAIM), min(figures.power, _WORST_CLAIM))
        alone = Price().plus(per_second, seconds_for(workload.alone, costs.rates))
        fused = Price().plus(per_second, seconds_for(workload.fused, costs.rates)) if workload.host else alone
        if Capability.CONSTANT_TENSORS_AS_INPUTS in device.capabilities:  # They travel with every request.
            moved = sum(value.nbytes for value in constant_weights(graph, [operation]).values())
            per_byte = Price(costs.transfer_seconds_per_byte, costs.transfer_seconds_per_byte)
            alone, fused = alone.plus(per_byte, moved), fused.plus(per_byte, moved)
        return Quote(alone, workload.host, fused)
