"""The subgraphs of IF and WHILE, as the planner sees them."""

from contextlib import suppress
from dataclasses import replace

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import BODIES, Graph, Operation
from nnsched.ops.inference import with_shapes


def arguments_of(operation: Operation) -> tuple[int, ...]:
    """The tensors that become the inputs of each body."""
    return operation.reads[1:] if operation.kind == "IF" else operation.reads


def with_own_bodies(graph: Graph) -> Graph:
    """Gives each use of a subgraph a copy, shaped for its arguments, so that it is placed on its own."""
    return replace(graph, operations=tuple(_with_own_bodies(graph, each) for each in graph.operations))


def _with_own_bodies(graph: Graph, operation: Operation) -> Operation:
    attrs = dict(operation.attrs)
    for name in BODIES.get(operation.kind, ()):
        body, arguments = attrs[name], graph.types(arguments_of(operation))
        steady = operation.kind == "IF" or all(type_.is_static for type_ in graph.types(operation.outputs))
        if steady and all(type_.is_static for type_ in arguments):
            with suppress(BadDataError):  # It may never run with these shapes; if it does, it fails then.
                body = with_shapes(body, [type_.shape for type_ in arguments])
        attrs[name] = with_own_bodies(body)
    return replace(operation, attrs=attrs)
