"""Carries shapes and known values forward through a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnsched.core.errors import BadDataError, concerning
from nnsched.graph.graph import FromTensor, Graph, Operation, Tensor
from nnsched.graph.structure import check_extent, check_size, check_structure
from nnsched.graph.types import Array, Shape, TensorType, are_compatible, format_shape, merge_shapes
from nnsched.ops.calls import attribute_value, call_of, check_call, is_concrete, make_call, output_types
from nnsched.ops.reference import run_operation
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call

_SMALL = 4096
"""Elements. Shape arithmetic stays below this, and is worth doing just to learn a shape."""


def checked(graph: Graph) -> Graph:
    """Validates a graph and its subgraphs, and fills in the shapes that follow from its inputs'."""
    check_extent(graph)
    return _checked(graph)


def _checked(graph: Graph) -> Graph:
    check_structure(graph)
    operations = []
    for operation in graph.operations:
        with concerning(operation.origin):
            inner = {name: _checked(sub) for name, sub in operation.attrs.items() if isinstance(sub, Graph)}
            operations.append(replace(operation, attrs={**operation.attrs, **inner}) if inner else operation)
            check_call(signature_of(operation.kind), call_of(graph, operations[-1]))
    graph = replace(graph, operations=tuple(operations))
    return _retyped(graph, _propagate(graph, None).types)


def with_shapes(graph: Graph, shapes: Sequence[Shape]) -> Graph:
    """The same operations and tensors, with the shapes that they have for inputs of these shapes."""
    if all(type_.shape == shape for type_, shape in zip(graph.types(graph.inputs), shapes, strict=True)):
        return graph
    return _retyped(graph, _propagate(graph, shapes).types)


def specialised(graph: Graph, shapes: Sequence[Shape], values: Mapping[int, Array | None]) -> Graph:
    """The graph for these input shapes alone, with all that follows from them computed.

    `values` gives some of the inputs by tensor index, with None for one that is omitted.
    Tensors keep their indices.
    """
    return _folded(graph, _propagate(graph, shapes, values, fold=True))


def fold_constants(graph: Graph) -> Graph:
    """Computes what depends on no input, not even on its shape."""
    return _folded(graph, _propagate(graph, None, fold=True, trust_shapes=False)).pruned()


@dataclass(frozen=True)
class _Facts:
    types: list[TensorType]
    values: dict[int, Array | None]
    unfolded: list[Operation]


def _propagate(
    graph: Graph,
    shapes: Sequence[Shape] | None,
    given: Mapping[int, Array | None] | None = None,
    *,
    fold: bool = False,
    trust_shapes: bool = True,
) -> _Facts:
    """Without `shapes`, the graph's own are kept, and must agree with those inferred."""
    types = [tensor.type for tensor in graph.tensors]
    values = {at: tensor.value for at, tensor in enumerate(graph.tensors) if tensor.value is not None}
    facts = _Facts(types, {**values, **(given or {})}, [])
    for index, shape in zip(graph.inputs, shapes or (), strict=False):
        types[index] = types[index].with_shape(shape)
        with concerning(graph.describe(index)):
            check_size(types[index])
    for original in graph.operations:
        signature = signature_of(original.kind)
        with concerning(original.origin):
            operation = _resolved(original, facts.values)
            inputs = [None if index is None else types[index] for index in operation.inputs]
            call = make_call(signature, inputs, graph.types(operation.outputs), operation.attrs)
            if operation is not original:
                check_call(signature, call)
            concrete = is_concrete(call)
            outputs = (
                output_types(signature, call) if concrete else [t.with_shape(None) for t in call.outputs]
            )
            for index, type_ in zip(operation.outputs, outputs, strict=True):
                types[index] = type_ if shapes is not None else _merged(graph, index, type_)
        known = facts.values
        if concrete and signature.reads_only_shapes and trust_shapes:
            known = {at: np.broadcast_to(False, types[at].extents) for at in operation.reads}
        if concrete and _is_foldable(operation, known, Call(call.inputs, tuple(outputs), {}), fold):
            results = run_operation(graph, operation, known)
            for index, result in zip(operation.outputs, results, strict=True):
                facts.values[index], types[index] = result, types[index].with_shape(result.shape)
        else:
            facts.unfolded.append(operation)
    return facts


def _resolved(operation: Operation, values: Mapping[int, Array | None]) -> Operation:
    """With the attributes that are known by now filled in, and without the inputs that are omitted."""
    omitted = {index for index in operation.reads if index in values and values[index] is None}
    if not omitted and not any(index in values for index in operation.parameters):
        return operation
    signature, attrs = signature_of(operation.kind), {}
    for name, value in operation.attrs.items():
        if not isinstance(value, FromTensor) or value.index not in values:
            attrs[name] = value
        elif (array := values[value.index]) is not None:
            attrs[name] = attribute_value(signature, name, array)
    return replace(
        operation, inputs=tuple(None if i in omitted else i for i in operation.inputs), attrs=attrs
    )


def _merged(graph: Graph, index: int, inferred: TensorType) -> TensorType:
    declared = graph.tensors[index].type.shape
    if not are_compatible(declared, inferred.shape):
        shapes = format_shape(inferred.shape), format_shape(declared)
        raise BadDataError(f"it gives {graph.describe(index)} the shape {shapes[0]}, not {shapes[1]}")
    return inferred.with_shape(merge_shapes(declared, inferred.shape))


def _is_foldable(operation: Operation, known: Mapping[int, object], call: Call, any_size: bool) -> bool:
    if operation.subgraphs or not all(index in known for index in operation.reads):
        return False
    read = 0 if signature_of(operation.kind).reads_only_shapes else sum(t.size for t in call.inputs if t)
    written = sum(type_.size for type_ in call.outputs if type_.is_static)
    # A small constant must not swell into a large one that stays in memory for good.
    return written <= max(read, _SMALL) and (any_size or read <= _SMALL)


def _retyped(graph: Graph, types: Sequence[TensorType]) -> Graph:
    pairs = zip(graph.tensors, types, strict=True)
    return replace(graph, tensors=tuple(Tensor(type_, tensor.name, tensor.value) for tensor, type_ in pairs))


def _folded(graph: Graph, facts: _Facts) -> Graph:
    inputs = set(graph.inputs)
    tensors = tuple(
        Tensor(type_, tensor.name, None if index in inputs else facts.values.get(index))
        for index, (tensor, type_) in enumerate(zip(graph.tensors, facts.types, strict=True))
    )
    return replace(graph, tensors=tensors, operations=tuple(facts.unfolded))
