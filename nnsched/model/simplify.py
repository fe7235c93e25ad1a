"""Readies an imported graph for placement, without changing what it computes."""

from dataclasses import replace

from nnsched.graph.graph import Graph, Operation
from nnsched.ops.inference import fold_constants


def simplified(graph: Graph) -> Graph:
    """A checked graph and its subgraphs with constants folded, each operation at its lowest level."""
    operations = tuple(_simplified_operation(graph, operation) for operation in graph.operations)
    return fold_constants(replace(graph, operations=operations))


def _simplified_operation(graph: Graph, operation: Operation) -> Operation:
    attrs = {
        name: simplified(value) if isinstance(value, Graph) else value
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
