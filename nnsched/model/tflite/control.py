"""Subgraphs and resource variables. A variable that a subgraph uses is passed in and out like any value."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nnsched.core.errors import concerning, require
from nnsched.graph.graph import Graph
from nnsched.graph.types import TensorType
from nnsched.model.tflite.node import Node
from nnsched.model.tflite.scope import Scope, Variable
from nnsched.model.tflite.tensors import promised_shape
from nnsched.ops.inference import checked
from nnsched.ops.reference import run_graph

CALLED_SUBGRAPHS = {
    "IF": ("then_subgraph", "else_subgraph"),
    "WHILE": ("cond_subgraph", "body_subgraph"),
    "CALL_ONCE": ("init_subgraph",),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph",),
}
"""The options by which each operator names subgraphs."""


@dataclass(frozen=True, slots=True)
class _Called:
    """A converted subgraph, with the inputs and outputs that are data rather than handles."""

    scope: Scope
    inputs: list[int]
    outputs: list[int]

    def graph(self, taken: Iterable[Variable], given: Iterable[Variable]) -> Graph:
        return self.scope.graph(self.inputs, self.outputs, taken, given)

    @property
    def output_handles(self) -> list[Variable | None]:
        return [self.scope.handles.get(position) for position in self.scope.subgraph.outputs]


def _call(node: Node, option: str, arguments: Sequence[int]) -> _Called:
    scope = Scope(node.scope.conversion, node.option(option))
    subgraph, inputs = scope.subgraph, []
    with concerning(f"subgraph {scope.number}"):
        count = len(subgraph.inputs)
        require(count == len(arguments), f"it takes {count} inputs, not {len(arguments)}")
        for position, argument in zip(subgraph.inputs, arguments, strict=True):
            if argument in node.scope.handles:
                scope.handles[position] = node.scope.handles[argument]
            else:
                inputs.append(scope.define(position, promised_shape(subgraph.tensors[position])))
        scope.convert_operators()
        return _Called(scope, inputs, _data(scope, subgraph.outputs))


def _data(scope: Scope, positions: Iterable[int]) -> list[int]:
    return [scope.read(position) for position in positions if position not in scope.handles]


def _variables(*called: _Called) -> tuple[list[Variable], list[Variable]]:
    """The variables that these subgraphs use, and those at the head of that list, which they assign."""
    assigned = dict.fromkeys(variable for each in called for variable in each.scope.assigned)
    read = dict.fromkeys(variable for each in called for variable in each.scope.incoming)
    return list(assigned | read), list(assigned)


def _outputs(node: Node, handles: Sequence[Variable | None], assigned: Iterable[Variable]) -> list[int]:
    scope, outputs = node.scope, []
    for position, handle in zip(node.output_positions(len(handles)), handles, strict=True):
        if handle is None:
            outputs.append(scope.define(position))
        else:
            scope.handles[position] = handle
    for variable in assigned:
        scope.assigned[variable] = scope.add(scope.conversion.variables[variable].type.with_shape(None))
        outputs.append(scope.assigned[variable])
    return outputs


def convert_if(node: Node) -> None:
    arguments = [node.position(slot) for slot in range(1, len(node.operator.inputs))]
    then, otherwise = (_call(node, option, arguments) for option in CALLED_SUBGRAPHS["IF"])
    require(then.output_handles == otherwise.output_handles, "its branches give different kinds of results")
    used, assigned = _variables(then, otherwise)
    inputs = [node.input(0), *_data(node.scope, arguments), *map(node.scope.current, used)]
    branches = {"then_branch": then.graph(used, assigned), "else_branch": otherwise.graph(used, assigned)}
    if outputs := _outputs(node, then.output_handles, assigned):
        node.emit("IF", inputs, outputs, branches)


def convert_while(node: Node) -> None:
    arguments = [node.position(slot) for slot in range(len(node.operator.inputs))]
    condition, body = (_call(node, option, arguments) for option in CALLED_SUBGRAPHS["WHILE"])
    handles = [node.scope.handles.get(argument) for argument in arguments]
    require(body.output_handles == handles, "its body must give one result of the same kind for each input")
    if condition.scope.assigned:
        node.lack("WHILE with a condition that assigns to a variable")
    used, assigned = _variables(condition, body)
    inputs = [*_data(node.scope, arguments), *map(node.scope.current, used)]
    graphs = {"condition": condition.graph(used, ()), "body": body.graph(used, assigned)}
    node.emit("WHILE", inputs, _outputs(node, handles, assigned), graphs)


def convert_composite(node: Node) -> None:
    """A named pattern, such as a normalisation, that brings its own definition as a subgraph."""
    outer, inner = node.scope, node.scope.inlined(node.option("decomposition_subgraph"))
    first, count = len(outer.operations), len(inner.subgraph.inputs)
    require(count == len(node.operator.inputs), f"it takes {count} inputs, not {len(node.operator.inputs)}")
    for slot, position in enumerate(inner.subgraph.inputs):
        inner.bind(position, node.input(slot))
    with concerning(f"subgraph {inner.number}"):
        inner.convert_operators()
        results = [inner.read(position) for position in inner.subgraph.outputs]
    for position, index in zip(node.output_positions(len(results)), results, strict=True):
        outer.bind(position, index)
    outer.operations[first:] = [
        replace(each, origin=node.operator.origin) for each in outer.operations[first:]
    ]


def convert_call_once(node: Node) -> None:
    """Runs the subgraph now. What it assigns is the model's initial state."""
    conversion, called = node.scope.conversion, _call(node, "init_subgraph", ())
    if conversion.needs:
        return
    used, assigned = _variables(called)
    graph = checked(called.scope.graph((), (), used, assigned))
    results = [type_ for operation in graph.operations for type_ in graph.types(operation.outputs)]
    if any(each.subgraphs for each in graph.operations) or not all(each.is_static for each in results):
        node.lack("CALL_ONCE with control flow or dynamic shapes")
        return
    conversion.charge(sum(type_.nbytes for type_ in results))
    values = run_graph(graph, [conversion.variables[variable].value for variable in used])
    for variable, type_, value in zip(assigned, graph.types(graph.outputs), values, strict=True):
        conversion.initialise(variable, type_, value)


def convert_var_handle(node: Node) -> None:
    (position,) = node.output_positions(1)
    node.scope.handles[position] = Variable(node.option("shared_name", ""), node.option("container", ""))


def convert_read_variable(node: Node) -> None:
    variable, (position,) = node.scope.handle(node.position(0)), node.output_positions(1)
    node.scope.conversion.declare(variable, node.output_type)
    node.scope.bind(position, _as_type(node, node.scope.current(variable), node.output_type))


def convert_assign_variable(node: Node) -> None:
    variable = node.scope.handle(node.position(0))
    node.scope.conversion.declare(variable, node.scope.stored_type(node.position(1)))
    declared = node.scope.conversion.variables[variable].type
    node.scope.assigned[variable] = _as_type(node, node.input(1), declared)


def _as_type(node: Node, index: int, wanted: TensorType) -> int:
    type_ = node.type(index)
    require(type_.kind is wanted.kind, f"one variable cannot be both {type_.kind} and {wanted.kind}")
    if wanted.kind.is_quantized and wanted.quantization != type_.quantization:
        return node.compute("QUANTIZE", [index], wanted)
    return index
