"""If, Loop and Scan. What a subgraph reads from outside becomes further inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import GraphProto

from nnsched.core.errors import require
from nnsched.graph.graph import Graph
from nnsched.graph.types import Kind, TensorType
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.scope import Scope
from nnsched.model.optimize.graph_builder import GraphBuilder
from nnsched.model.optimize.movement import (
    expanded,
    extent,
    joined,
    moved_axis,
    reshaped,
    reshaped_by,
    shape,
    sliced,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.families.control import common_shape


def _if(op: Operator) -> list[Value]:
    condition, graphs = op.input(), (op["then_branch"], op["else_branch"])
    if condition.number is not None:
        return op.scope.inlined().convert_graph(graphs[not condition.number])
    scopes = [op.scope.nested() for _ in graphs]
    results = [scope.convert_graph(graph) for scope, graph in zip(scopes, graphs, strict=True)]
    captured = list(dict.fromkeys(value for scope in scopes for value in scope.captured))
    types = [
        a.type.with_shape(common_shape(a.type.shape, b.type.shape)) for a, b in zip(*results, strict=True)
    ]
    first, second = (
        scope.builder.finish(list(map(scope.brought_in, captured)), outputs)
        for scope, outputs in zip(scopes, results, strict=True)
    )
    return op.builder.apply_many(
        "IF", [reshaped(condition, (1,)), *captured], types, then_branch=first, else_branch=second
    )


@dataclass(frozen=True, slots=True)
class _Round:
    proceed: Value
    carried: Sequence[Value]
    scanned: Sequence[Value]


_Body = Callable[[Scope, Value, Value, Sequence[Value]], _Round]
"""Converts one round, given its number, the last round's condition and the carried values."""


def _looped(
    op: Operator, count: Value | None, proceed: Value, initial: Sequence[Value], body: _Body
) -> list[Value]:
    """The last carried values, and then each round's scanned values, stacked."""
    shapes = [value.type.shape for value in initial]
    state = [op.builder.constant(0), reshaped(proceed, ()), *initial]
    while True:  # Until the body keeps all that is assumed about the shapes that it carries.
        scope = op.scope.nested()
        types = [value.type.with_shape(shape) for value, shape in zip(state, [(), (), *shapes], strict=True)]
        number, going, *carried = inputs = list(map(scope.builder.input, types))
        result = body(scope, number, going, carried)
        kept = [
            common_shape(shape, value.type.shape) for shape, value in zip(shapes, result.carried, strict=True)
        ]
        if kept == shapes:
            break
        shapes = kept
    outputs = [number + 1, reshaped(result.proceed, ()), *result.carried]
    for value in result.scanned:  # Each is piled up flat, beside the shape of the latest.
        state += [
            op.builder.constant([], value.kind),
            op.builder.constant([extent or 0 for extent in _known_shape(value)]),
        ]
        types += [value.type.with_shape((None,)), state[-1].type]
        inputs += map(scope.builder.input, types[-2:])
        outputs += [joined([inputs[-2], reshaped_by(value, (-1,))], 0), shape(value)]
    limit = reshaped(count, ()) if count else op.builder.constant(2**63 - 1)
    operands = [*state, limit, *scope.captured]
    inputs += [scope.builder.input(limit.type), *scope.captured.values()]
    condition = _condition(
        GraphBuilder(op.builder.allowance), op, [value.type for value in inputs], len(state)
    )
    rounds, _, *last = op.builder.apply_many(
        "WHILE", operands, types, condition=condition, body=scope.builder.finish(inputs, outputs)
    )
    piles = zip(last[len(initial) :: 2], last[len(initial) + 1 :: 2], result.scanned, strict=True)
    return [*last[: len(initial)], *(_stacked(rounds, *each) for each in piles)]


def _known_shape(value: Value) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in value.dims)


def _condition(builder: GraphBuilder, op: Operator, types: Sequence[TensorType], limit_at: int) -> Graph:
    builder.origin = op.builder.origin
    number, going, *_ = inputs = list(map(builder.input, types))
    return builder.finish(
        inputs, [expanded(number.test("LESS", inputs[limit_at]).apply("LOGICAL_AND", going), 0)]
    )


def _stacked(rounds: Value, pile: Value, each: Value, like: Value) -> Value:
    type_ = like.type.with_shape((None, *_known_shape(like)))
    return pile.builder.apply_many("RESHAPE", [pile], [type_], shape=joined([expanded(rounds, 0), each], 0))[
        0
    ]


def _called(scope: Scope, graph: GraphProto, arguments: Sequence[Value]) -> list[Value]:
    require(len(graph.input) == len(arguments), f"its body must have {len(arguments)} inputs")
    for parameter, argument in zip(graph.input, arguments, strict=True):
        scope.bind(parameter.name, argument)
    return scope.convert_graph(graph)


def _loop(op: Operator) -> list[Value]:
    given, initial = op.optional(1), [op.input(at) for at in range(2, len(op.node.input))]

    def body(scope: Scope, number: Value, going: Value, carried: Sequence[Value]) -> _Round:
        proceed, *outputs = _called(scope, op["body"], [number, going, *carried])
        return _Round(proceed, outputs[: len(carried)], outputs[len(carried) :])

    return _looped(op, op.optional(0), given or op.builder.constant(True, Kind.BOOL), initial, body)


def _scan(op: Operator) -> list[Value]:
    support(op.version >= 9, "Scan before opset 9")
    count = op["num_scan_inputs"]
    require(0 < count <= len(op.inputs), f"it cannot scan {count} of {len(op.inputs)} inputs")
    initial, sequences = op.inputs[:-count], op.inputs[-count:]

    def setting(name: str, at: int) -> int:
        return int(op[name][at]) if op[name] else 0

    def turned(sequence: Value, backwards: int) -> Value:
        return sliced(sequence, {0: slice(None, None, -1)}) if backwards else sequence

    sequences = [
        turned(moved_axis(each, setting("scan_input_axes", at), 0), setting("scan_input_directions", at))
        for at, each in enumerate(sequences)
    ]

    def body(scope: Scope, number: Value, going: Value, carried: Sequence[Value]) -> _Round:
        slices = [scope.brought_in(each).apply("GATHER", number) for each in sequences]
        outputs = _called(scope, op["body"], [*carried, *slices])
        return _Round(going, outputs[: len(carried)], outputs[len(carried) :])

    results = _looped(op, extent(sequences[0], 0), op.builder.constant(True, Kind.BOOL), initial, body)
    stacks = (
        moved_axis(turned(each, setting("scan_output_directions", at)), 0, setting("scan_output_axes", at))
        for at, each in enumerate(results[len(initial) :])
    )
    return [*results[: len(initial)], *stacks]


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
