"""Tells which of a graph's tensors give sizes, and which give attributes that cannot be symbols."""

from collections import Counter

from nnsched.graph.graph import FromTensor, Graph, Operation
from nnsched.ops.contents import (
    follows_sizes,
    may_hold_sizes,
)
from nnsched.ops.registry import signature_of


def fixed_parameters(graph: Graph) -> set[int]:
    """The tensors that give attributes which cannot be symbols, so that a trace needs their values."""
    tensors = {index for operation in graph.operations for index in operation.parameters}
    as_sizes = Counter(index for operation in graph.operations for index in size_parameters(operation))
    in_all = Counter(index for operation in graph.operations for index in operation.parameters)
    return {
        each
        for each in tensors
        if as_sizes[each] < in_all[each] or not may_hold_sizes(graph.tensors[each].type)
    }


def size_parameters(operation: Operation) -> list[int]:
    names = signature_of(operation.kind).size_attrs
    return [
        each.index for name, each in operation.attrs.items() if name in names and isinstance(each, FromTensor)
    ]


def deciding_shapes(graph: Graph) -> set[int]:
    """The tensors whose elements become sizes, directly or through arithmetic that can be followed."""
    wanted: set[int] = set()
    for operation in reversed(graph.operations):
        wanted.update(size_parameters(operation) if operation.parameters else ())
        if not wanted.isdisjoint(operation.outputs) and follows_sizes(operation.kind):
            wanted.update(operation.reads)
    return wanted
