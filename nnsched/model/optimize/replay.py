"""Runs a pass: copies a graph into a new builder, and offers each operation to some rules on the way."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nnsched.core.errors import concerning
from nnsched.graph.graph import FromTensor, Graph, Operation
from nnsched.model.optimize.graph_builder import GraphBuilder
from nnsched.model.optimize.movement import expanded, reshaped_by, squeezed, transposed
from nnsched.model.optimize.values import Allowance, Node, Value

Rule = Callable[[Node], Value | list[Value] | None]
"""Gives values that equal the node's outputs, or None to leave it to the next rule.

The node's inputs are rewritten already. A rule changes nothing: it adds what it prefers, and whatever
is left without a reader is dropped at the end.
"""
Rules = Callable[[Graph, Operation], Sequence[Rule]]


def rewritten(graph: Graph, rules: Rules, allowance: Allowance) -> Graph:
    builder = GraphBuilder(allowance)
    values = {
        index: builder.input(graph.tensors[index].type, graph.tensors[index].name) for index in graph.inputs
    }
    uses = graph.uses()

    def read(index: int) -> Value:
        if index not in values:
            tensor = graph.tensors[index]
            values[index] = builder.constant(tensor.value, tensor.type, tensor.name)
        return values[index]

    def attribute(value: Any) -> Any:
        if isinstance(value, Graph):
            return rewritten(value, rules, allowance)
        return read(value.index) if isinstance(value, FromTensor) else value

    for operation in graph.operations:
        builder.origin = operation.origin
        with concerning(operation.origin):
            inputs = tuple(None if index is None else read(index) for index in operation.inputs)
            attrs = {name: attribute(value) for name, value in operation.attrs.items()}
            node = Node(operation.kind, inputs, attrs, graph.types(operation.outputs), operation.origin)
            offers = (rule(node) for rule in (*rules(graph, operation), _plainest))
            result = next(filter(None, offers), None) or builder.add(node)
        for index, value in zip(
            operation.outputs, result if isinstance(result, list) else [result], strict=True
        ):
            values[index] = value
            value.uses = max(value.uses - (value in inputs), 0) + uses[index]
            value.name = value.name or graph.tensors[index].name
    result_graph = builder.finish(list(map(read, graph.inputs)), list(map(read, graph.outputs)))
    return replace(result_graph, name=graph.name, relaxed=graph.relaxed)


def _plainest(node: Node) -> Value | None:
    """Movements may have become simpler, or needless, through what was done to their inputs."""
    if node.kind == "RESHAPE":
        return reshaped_by(node.source, node["shape"], node["copy_zeros"])
    if node.parameters:
        return None
    if node.kind == "TRANSPOSE" and node["perm"] is not None:
        return transposed(node.source, node["perm"])
    if node.kind == "SQUEEZE" and node["axes"] and node.types[0].rank not in (None, 1):
        return squeezed(node.source, *node["axes"])
    return expanded(node.source, node["axis"]) if node.kind == "EXPAND_DIMS" else None
