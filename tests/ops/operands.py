"""Runs one operation on arrays. `quantized` gives an array a scale; Python's numbers are 32 bits wide."""

from dataclasses import dataclass

import numpy as np

from nnsched.graph.graph import Graph, Operation, Origin, Tensor
from nnsched.graph.types import ChannelScales, Kind, TensorType
from nnsched.ops.calls import feature_level, work
from nnsched.ops.inference import checked
from nnsched.ops.reference import run_graph

_QUANTIZED = {"uint8": Kind.QUINT8, "int8": Kind.QINT8, "int16": Kind.QSYMM16, "uint16": Kind.QUINT16}


@dataclass(frozen=True)
class Operand:
    array: np.ndarray
    type: TensorType


def quantized(values, dtype, scale, zero_point=0, *, axis=0):
    """A sequence of scales lies along `axis`."""
    array = np.asarray(values, dtype)
    scales = np.asarray(scale, np.float32)
    if scales.ndim:
        channels = ChannelScales(axis, tuple(scales.tolist()))
        return Operand(array, TensorType(Kind.QCHANNEL8, array.shape, channels=channels))
    return Operand(array, TensorType(_QUANTIZED[array.dtype.name], array.shape, scales.item(), zero_point))


def quantized_type(dtype, scale, zero_point=0):
    return quantized(0, dtype, scale, zero_point).type


def plain_type(dtype):
    return TensorType(Kind[np.dtype(dtype).name.upper()], None)


def operand(value):
    if isinstance(value, Operand):
        return value
    array = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        array = array.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[array.dtype.kind])
    return Operand(array, plain_type(array.dtype).with_shape(array.shape))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def _graph(name, inputs, to, attrs):
    types = [operand(each).type for each in inputs if each is not None]
    results = [each.with_shape(None) for each in (to if isinstance(to, list) else [to or types[0]])]
    tensors = tuple(map(Tensor, [*types, *results]))
    given, writes = tuple(range(len(types))), tuple(range(len(types), len(tensors)))
    numbers = iter(given)
    reads = tuple(None if each is None else next(numbers) for each in inputs)
    return checked(Graph(tensors, (Operation(name, reads, writes, attrs, Origin(0, name)),), given, writes))


def run_all(name, *inputs, to, **attrs):
    """An output for each type in the list `to`. An input of None is omitted."""
    arrays = [operand(each).array for each in inputs if each is not None]
    return run_graph(_graph(name, inputs, to, attrs), arrays)


def run(name, *inputs, to=None, **attrs):
    """The output, whose type is `to`, or else that of the first input."""
    graph = _graph(name, inputs, to, attrs)
    (result,) = run_graph(graph, [operand(each).array for each in inputs if each is not None])
    assert result.shape == graph.tensors[-1].type.shape
    return result


def level(name, *inputs, to=None, **attrs):
    """The feature level as a number from 1 to 8, or None."""
    graph = _graph(name, inputs, to, attrs)
    found = feature_level(graph, graph.operations[0])
    return found and found.ordinal


def cost(name, *inputs, **attrs):
    graph = _graph(name, inputs, None, attrs)
    return work(graph, graph.operations[0])
