"""Makes a model of an .onnx file."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, NodeProto, ValueInfoProto, defs

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.core.spill import Spill
from nnsched.graph.graph import Graph, Operation, Origin, Tensor
from nnsched.graph.structure import check_extent
from nnsched.model.data_files import DataFiles
from nnsched.model.model import Model
from nnsched.model.onnx import contributed
from nnsched.model.onnx.errors import MissingValueError, UnsupportedError, as_bad_data, printable, support
from nnsched.model.onnx.functions import (
    STANDARD_DOMAINS,
    by_its_schema,
    check_node_count,
    inlined,
    standard_opset,
)
from nnsched.model.onnx.microsoft import DEFINITIONS
from nnsched.model.onnx.microsoft.schema import Definition
from nnsched.model.onnx.operator import Operator, Results, schema_of
from nnsched.model.onnx.operators import CONVERTERS
from nnsched.model.onnx.ranks import for_any_rank
from nnsched.model.onnx.scope import Conversion, Scope
from nnsched.model.onnx.sequences import Item, as_tensor
from nnsched.model.onnx.symbols import Symbols, symbols_of, with_trial_shapes
from nnsched.model.onnx.tensors import Weights, declared_type
from nnsched.model.onnx.wire import without_weights
from nnsched.model.optimize.graph_builder import GraphBuilder
from nnsched.model.optimize.passes import optimized
from nnsched.model.optimize.values import Allowance, UnknownRankError, Value

NEWEST_OPSET = 29
"""A later one may give an operator another meaning."""


@np.errstate(all="ignore")  # Weights may be infinite, or fold to that.
def model_from_onnx(source: BinaryIO, name: str, data_files: DataFiles, spill: Spill) -> Model:
    graph, output_names, symbols, allowance = _imported(source, data_files, spill)
    check_extent(graph)
    with as_bad_data():
        graph = optimized(graph, allowance)
    graph = _with_output_names(graph, output_names)
    free_axes = tuple(
        frozenset(axis for axis, extent in enumerate(type_.shape or ()) if extent is None)
        for type_ in graph.types(graph.inputs)
    )
    return Model(with_trial_shapes(graph, symbols), name, free_axes=free_axes)


def _imported(
    source: BinaryIO, data_files: DataFiles, spill: Spill
) -> tuple[Graph, list[str], Symbols, Allowance]:
    """A small file is parsed whole. That holds a copy of the weights, which goes when this returns."""
    try:
        size = spill.model_bytes
        file = ModelProto.FromString(without_weights(source, size) if spill.takes(size) else source.read())
    except (DecodeError, ValueError):
        raise BadDataError("it starts like an .onnx file, but is truncated or damaged") from None
    opset, newest = standard_opset(file.opset_import), min(NEWEST_OPSET, defs.onnx_opset_version())
    require(file.graph.output and file.opset_import, "it has no outputs or no opset, so it may be truncated")
    require(opset is None or 0 < opset <= newest, f"it has opset {opset}, and nnsched reads up to {newest}")
    weights, functions = (
        Weights(data_files, source, spill),
        {(f.domain, f.name, f.overload): f for f in file.functions},
    )
    check_node_count(file.graph.node, functions)
    conversion = Conversion(weights, functions, _convert_node)
    scope = Scope(conversion, GraphBuilder(weights.allowance), opset or newest)
    for nodes in (file.graph.node, *(function.node for function in file.functions)):
        _note_unknown_operators(scope, nodes)
    stored = {tensor.name for tensor in file.graph.initializer}
    given = [each for each in file.graph.input if each.name not in stored]  # Older files list weights too.
    try:
        inputs = _inputs(scope, given)
        outputs = scope.convert_graph(file.graph)
    except BadDataError:
        _refuse_if_lacking(conversion)  # That is the likelier cause, and the more useful to know.
        raise
    for declared, output in zip(file.graph.output, outputs, strict=True):
        if not isinstance(output, Value):
            conversion.needs.setdefault("sequence values", f"output {declared.name!r}")
    _refuse_if_lacking(conversion)
    names = [_name(each.name) for each in file.graph.output]
    symbols = [symbols_of(each.type) for each in given]
    return scope.builder.finish(inputs, list(map(as_tensor, outputs))), names, symbols, weights.allowance


def _name(stored: str | bytes) -> str:
    return stored if isinstance(stored, str) else stored.decode(errors="replace")


def _inputs(scope: Scope, given: Iterable[ValueInfoProto]) -> list[Value]:
    inputs = []
    for each in given:
        with concerning(f"input {each.name!r}"):
            try:
                inputs.append(scope.builder.input(declared_type(each.type), _name(each.name)))
                scope.bind(each.name, inputs[-1])
            except UnsupportedError as error:
                scope.conversion.needs.setdefault(error.need, f"input {each.name!r}")
                scope.bind(each.name, None)
    return inputs


def _is_contributed(node: NodeProto) -> bool:
    return node.domain == contributed.DOMAIN and node.op_type in contributed.STANDARD_FORMS


def _definition(node: NodeProto) -> Definition | None:
    return DEFINITIONS.get(("" if node.domain in STANDARD_DOMAINS else node.domain, node.op_type))


def _unknown_operator(scope: Scope, node: NodeProto) -> str | None:
    if _definition(node):
        return None
    if (node.domain, node.op_type, node.overload) in scope.conversion.functions or _is_contributed(node):
        return None
    if node.domain not in STANDARD_DOMAINS:
        return f"{printable(node.domain)}.{printable(node.op_type)}"
    return None if node.op_type in CONVERTERS else printable(node.op_type)


def _note_unknown_operators(scope: Scope, nodes: Iterable[NodeProto]) -> None:
    for index, node in enumerate(nodes):
        if need := _unknown_operator(scope, node):
            scope.conversion.needs.setdefault(need, f"operation {index}")
        for attribute in node.attribute:
            _note_unknown_operators(scope, attribute.g.node)


def _refuse_if_lacking(conversion: Conversion) -> None:
    needs = [f"{need} (first in {place})" for need, place in conversion.needs.items()]
    if needs:
        raise BadDataError(f"it needs what nnsched does not support: {'; '.join(needs)}") from None


def _convert_node(scope: Scope, node: NodeProto) -> None:
    results: Results = [None] * len(node.output)
    try:
        with as_bad_data():
            try:
                results = _results(scope, node)
            except UnknownRankError:
                results = _results_for_any_rank(scope, node)
    except UnsupportedError as error:
        scope.conversion.needs.setdefault(error.need, f"operation {scope.builder.origin.index}")
    except MissingValueError:
        pass
    for name, value in zip(node.output, results, strict=False):
        if name:
            scope.bind(name, value)


def _results_for_any_rank(scope: Scope, node: NodeProto) -> Results:
    def named(inner: Scope) -> list[Item]:
        pairs = zip(node.output, _results(inner, node), strict=False)
        return [each for name, each in pairs if name and isinstance(each, Item)]

    results = iter(for_any_rank(scope, node, named))
    return [next(results) if name else None for name in node.output]


def _results(scope: Scope, node: NodeProto) -> Results:
    if need := _unknown_operator(scope, node):
        raise UnsupportedError(need)
    if function := scope.conversion.functions.get((node.domain, node.op_type, node.overload)):
        return inlined(scope, node, function)
    if _is_contributed(node):
        return inlined(scope, node, contributed.function_for(node))
    definition = _definition(node)
    schema = definition.schema if definition else schema_of(node.op_type, scope.opset)
    if schema is None:
        raise BadDataError(f"opset {scope.opset} has no such operator")
    operator = Operator(scope, node, schema)
    results = (definition.convert if definition else CONVERTERS[node.op_type])(operator)
    if results is None:
        results = by_its_schema(operator)
    else:
        operator.check_all_read()
    results = [results] if isinstance(results, Item) else results
    support(not any(node.output[len(results) :]), f"{node.op_type} with {len(node.output)} outputs")
    return [
        operator.narrowed(at, each) if isinstance(each, Value) else each for at, each in enumerate(results)
    ]


def _with_output_names(graph: Graph, names: Sequence[str]) -> Graph:
    """An output that is also an input, or another output, gets a copy to bear its name."""
    tensors, operations, outputs = list(graph.tensors), list(graph.operations), list[int]()
    for index, name in zip(graph.outputs, names, strict=True):
        if tensors[index].name != name and index in (*graph.inputs, *outputs):
            origin = Origin(len(operations), "copy to an output")
            operations.append(Operation("CAST", (index,), (len(tensors),), {}, origin))
            tensors.append(Tensor(tensors[index].type))
            index = len(tensors) - 1
        tensors[index] = replace(tensors[index], name=name)
        outputs.append(index)
    return replace(graph, tensors=tuple(tensors), operations=tuple(operations), outputs=tuple(outputs))
