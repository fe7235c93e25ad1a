"""Tells what TFLite's delegate does to a plan: the forms that it offers, and the partitions that it drops."""

from collections import Counter
from collections.abc import Sequence

from nnsched.core.levels import FeatureLevel
from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation, all_graphs
from nnsched.model.delegate import DelegatedGraph, forms_of
from nnsched.plan.android import cpu_among
from nnsched.plan.partition import Choice, Choices, Rejection, Step

_PARTITIONS_KEPT = 3


def with_forms(main: Graph, choices: Choices) -> Choices:
    """The same choices, with reasons that say in which form each driver was offered the operation."""
    placed = ((graph, each) for graph in all_graphs(main) for each in graph.operations if each in choices)
    return {operation: _with_forms(graph, operation, choices[operation]) for graph, operation in placed}


def _with_forms(graph: Graph, operation: Operation, choice: Choice) -> Choice:
    if not forms_of(graph, operation, FeatureLevel.HIDL_1_0):
        return choice

    def noted(reason: str, device: Device | None) -> str:
        forms = forms_of(graph, operation, device.feature_level) if device else []
        return f"{reason}; TFLite's delegate offers it {', '.join(forms)}" if forms else reason

    rejections = (
        Rejection(each.device, each.declined, noted(each.reason, each.device)) for each in choice.rejections
    )
    return Choice(choice.device, noted(choice.reason, choice.device), tuple(rejections))


def partition_warnings(graph: Graph, steps: Sequence[Step]) -> tuple[str, ...]:
    if not isinstance(graph, DelegatedGraph):
        return ()
    cpu = cpu_among(step.device for step in steps)
    counts = Counter(step.device for step in steps if step.device is not cpu)
    return tuple(
        f"{device.name} has {count} partitions; by default TFLite's delegate keeps the {_PARTITIONS_KEPT} "
        "largest and runs the rest on the CPU"
        for device, count in counts.items()
        if count > _PARTITIONS_KEPT
    )
