"""Readies an imported graph for placement, without changing what it computes."""

from dataclasses import replace

from nnsched.graph.graph import Graph, Operation
from nnsched.ops.inference import fold_constants


def simplified(graph: Graph) -> Graph:
    """A checked graph and its subgraphs with constants folded, each operation at its lowest level."""
    return fold_constants(_lowered(graph))


def _lowered(graph: Graph) -> Graph:
    return replace(graph, operations=tuple(_lowered_operation(graph, each) for each in graph.operations))


def _lowered_operation(graph: Graph, operation: Operation) -> Operation:
    attrs = {
        name: _lowered(value) if isinstance(value, Graph) else value
        for name, value in operation.attrs.items()
        if not _is_idle(graph, operation, name)
    }
    return replace(operation, attrs=attrs)


def _is_idle(graph: Graph, operation: Operation, attribute: str) -> bool:
    """Whether an attribute that NNAPI lacks makes no difference at the ranks that inference has found."""
    rank = graph.tensors[operation.outputs[0]].type.rank
    if attribute == "to_scalar":
        return rank not in (0, None)
    return attribute == "keep_dims" and operation.kind == "FULLY_CONNECTED" and rank == 2
