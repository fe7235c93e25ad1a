"""The time that a device's costs give for a graph. The planner and the simulated devices both go by it."""

import math
from collections import defaultdict

from nnsched.devices.cost.work import Amounts, Rates, Work
from nnsched.devices.cost.workload import workloads
from nnsched.devices.interface import Costs, Performance
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Kind

UNLISTED = Performance(math.inf, math.inf)
_ITERATIONS = 10


def performance_of(graph: Graph, operation: Operation, costs: Costs) -> Performance:
    """The figures that apply to the operation, apart from its subgraphs."""
    if operation.subgraphs:
        return costs.branch if operation.kind == "IF" else costs.loop
    kind = graph.tensors[(*operation.reads, *operation.outputs)[0]].type.kind
    return costs.relaxed if graph.relaxed and kind is Kind.FLOAT32 else costs.by_kind.get(kind, UNLISTED)


def repeats(operation: Operation) -> float:
    """How often each subgraph of an IF or WHILE is taken to run."""
    return 0.5 if operation.kind == "IF" else _ITERATIONS


def seconds_for(amounts: Amounts, rates: Rates) -> float:
    return sum(amount * rates[work] for work, amount in amounts.items())


def weighted_amounts(graph: Graph, costs: Costs) -> Amounts:
    """All the work of a graph that runs as one step, each part times the device's figure for it."""
    total = defaultdict[Work, float](float)
    for operation, workload in workloads(graph).items():
        inner = ((repeats(operation), weighted_amounts(each, costs)) for each in operation.subgraphs)
        for weight, amounts in ((performance_of(graph, operation, costs).time, workload.fused), *inner):
            for work, amount in amounts.items():
                total[work] += weight * amount
    return total


def compute_seconds(graph: Graph, costs: Costs) -> float:
    """For a graph that runs as one step, without the launch and the transfers."""
    return seconds_for(weighted_amounts(graph, costs), costs.rates)
