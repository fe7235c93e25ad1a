"""Carries shapes and known values forward through a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnsched.core.errors import BadDataError, concerning
from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.structure import check_extent, check_size, check_structure
from nnsched.graph.types import Array, Shape, TensorType, are_compatible, format_shape, merge_shapes
from nnsched.ops.calls import (
    call_of,
    check_call,
    check_parameters,
    is_concrete,
    make_call,
    output_types,
    with_known_attributes,
)
from nnsched.ops.reference import run_operation
from nnsched.ops.registry import signature_of

SMALL = 4096
"""Elements. Shape arithmetic stays below this, and is worth doing just to learn a shape."""
FOLDING_GROWTH = 8
"""Larger results are folded until they add up to this many times the graph's own constants."""


def checked(graph: Graph) -> Graph:
    """Validates a graph and its subgraphs, and fills in the shapes that follow from its inputs'."""
    check_extent(graph)
    return _innermost_first(_checked, graph, {})


def _checked(graph: Graph) -> Graph:
    check_structure(graph)
    for operation in graph.operations:
        with concerning(operation.origin):
            check_call(signature_of(operation.kind), call_of(graph, operation))
            check_parameters(graph, operation)
    return _retyped(graph, _propagate(graph, None).types)


def _innermost_first(rewrite: Callable[[Graph], Graph], graph: Graph, done: dict[Graph, Graph]) -> Graph:
    """Rewrites the subgraphs and then the graph. Through `done`, one with several uses stays one object."""

    def with_subgraphs_rewritten(operation: Operation) -> Operation:
        graphs = {name: each for name, each in operation.attrs.items() if isinstance(each, Graph)}
        with concerning(operation.origin):
            inner = {name: _innermost_first(rewrite, each, done) for name, each in graphs.items()}
        return replace(operation, attrs={**operation.attrs, **inner})

    if graph not in done:
        operations = (with_subgraphs_rewritten(each) if each.subgraphs else each for each in graph.operations)
        done[graph] = rewrite(replace(graph, operations=tuple(operations)))
    return done[graph]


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
    """Computes what depends on no input, not even on its shape, in the graph and in its subgraphs."""

    def fold(graph: Graph) -> Graph:
        return _folded(graph, _propagate(graph, None, fold=True, trust_shapes=False)).pruned()

    return _innermost_first(fold, graph, {})


@dataclass
class _Facts:
    types: list[TensorType]
    values: dict[int, Array | None]
    unfolded: list[Operation]
    allowance: int
    """How many more elements may be folded into tensors that are not small."""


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
    allowance = FOLDING_GROWTH * sum(value.size for value in values.values()) if fold else 0
    facts = _Facts(types, {**values, **(given or {})}, [], allowance)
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
        if concrete and _is_foldable(operation, known, facts):
            _fold(graph, operation, known, facts)
        else:
            facts.unfolded.append(operation)
    return facts


def _resolved(operation: Operation, values: Mapping[int, Array | None]) -> Operation:
    """With the attributes that are known by now filled in, and without the inputs that are omitted."""
    omitted = {index for index in operation.reads if index in values and values[index] is None}
    if not omitted and not any(index in values for index in operation.parameters):
        return operation
    return replace(
        operation,
        inputs=tuple(None if index in omitted else index for index in operation.inputs),
        attrs=with_known_attributes(signature_of(operation.kind), operation.attrs, values),
    )


def _merged(graph: Graph, index: int, inferred: TensorType) -> TensorType:
    declared = graph.tensors[index].type.shape
    if not are_compatible(declared, inferred.shape):
        shapes = format_shape(inferred.shape), format_shape(declared)
        raise BadDataError(f"it gives {graph.describe(index)} the shape {shapes[0]}, not {shapes[1]}")
    return inferred.with_shape(merge_shapes(declared, inferred.shape))


def _is_foldable(operation: Operation, known: Mapping[int, object], facts: _Facts) -> bool:
    signature = signature_of(operation.kind)
    if operation.subgraphs or signature.is_random or not all(index in known for index in operation.reads):
        return False
    reads = () if signature.reads_only_shapes else operation.reads
    read, written = (
        sum(facts.types[index].size for index in indices if facts.types[index].is_static)
        for indices in (reads, operation.outputs)
    )
    return is_worth_folding(read, written, facts.allowance)


def is_worth_folding(read: int, written: int, allowance: int) -> bool:
    """A small constant must not swell into a large one that stays in memory for good."""
    return max(read, written) <= SMALL or written <= read <= allowance


def _fold(graph: Graph, operation: Operation, known: Mapping[int, Array | None], facts: _Facts) -> None:
    for index, result in zip(operation.outputs, run_operation(graph, operation, known), strict=True):
        value = np.array(result, order="C")  # A view could be of an array that the caller goes on to change.
        value.flags.writeable = False
        facts.values[index], facts.types[index] = value, facts.types[index].with_shape(value.shape)
        facts.allowance -= value.size if value.size > SMALL else 0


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
