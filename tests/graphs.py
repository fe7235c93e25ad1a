"""States graphs as plain data, with nothing checked or inferred, so that they can be wrong."""

from dataclasses import replace

from nnsched.graph.graph import Graph, Operation, Origin, Tensor
from nnsched.graph.types import Kind, TensorType
from tests.ops.operands import operand


def tensor(shape, kind=Kind.FLOAT32):
    return Tensor(TensorType(kind, None if shape is None else tuple(shape)))


def constant(value):
    made = operand(value)
    return Tensor(made.type, value=made.array)


def op(kind, inputs, outputs, **attrs):
    return Operation(kind, tuple(inputs), tuple(outputs), attrs, Origin(0, kind))


def graph(tensors, operations, inputs, outputs):
    numbered = (replace(each, origin=Origin(at, each.kind)) for at, each in enumerate(operations))
    return Graph(tuple(tensors), tuple(numbered), tuple(inputs), tuple(outputs))


def kinds(graph):
    return [operation.kind for operation in graph.operations]
