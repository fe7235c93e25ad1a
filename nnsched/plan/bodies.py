"""The subgraphs of IF and WHILE, as the planner sees them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph, Operation
from nnsched.ops.inference import with_shapes

_BODIES = {"IF": ("then_branch", "else_branch"), "WHILE": ("condition", "body")}


def bodies_of(operation: Operation) -> tuple[Graph, ...]:
    return tuple(operation.attrs[name] for name in _BODIES.get(operation.kind, ()))


def arguments_of(operation: Operation) -> tuple[int, ...]:
    """The tensors that become the inputs of each body."""
    return operation.reads[1:] if operation.kind == "IF" else operation.reads


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for operation in graph.operations:
        for body in bodies_of(operation):
            yield from all_graphs(body)


def with_own_bodies(graph: Graph) -> Graph:
    """Gives each use of a subgraph a copy, shaped for its arguments, so that it is placed on its own."""
    return replace(graph, operations=tuple(_with_own_bodies(graph, each) for each in graph.operations))


def _with_own_bodies(graph: Graph, operation: Operation) -> Operation:
    attrs = dict(operation.attrs)
    for name in _BODIES.get(operation.kind, ()):
        body, arguments = attrs[name], graph.types(arguments_of(operation))
        steady = operation.kind == "IF" or all(type_.is_static for type_ in graph.types(operation.outputs))
        if steady and all(type_.is_static for type_ in arguments):
            with suppress(BadDataError):  # It may never run with these shapes; if it does, it fails then.
                body = with_shapes(body, [type_.shape for type_ in arguments])
        attrs[name] = with_own_bodies(body)
    return replace(operation, attrs=attrs)
