"""If, Loop and Scan. What a subgraph reads from outside becomes further inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from nnsched.core.errors import require
from nnsched.graph.graph import Graph
from nnsched.graph.types import Kind, TensorType
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.scope import Scope
from nnsched.model.onnx.sequences import Item, Packed, all_packed, as_tensor, tensors_of, with_tensors
from nnsched.model.optimize.extents import stretched_from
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

Branch = Callable[[Scope], Sequence[Item]]


def _if(op: Operator) -> Sequence[Item]:
    yes, no = op["then_branch"], op["else_branch"]
    return branched(
        op.scope, op.input(), lambda scope: scope.convert_graph(yes), lambda scope: scope.convert_graph(no)
    )


def branched(outer: Scope, condition: Value, *branches: Branch) -> Sequence[Item]:
    """The results of the first branch if the condition holds, and otherwise those of the second."""
    if condition.number is not None:
        return branches[not condition.number](outer.inlined())
    scopes = [outer.nested() for _ in branches]
    pairs = zip(*(branch(scope) for branch, scope in zip(branches, scopes, strict=True)), strict=True)
    alike = [_alike(pair, scopes) for pair in pairs]
    results = [tensors_of(column) for column in zip(*alike, strict=True)]
    captured = list(dict.fromkeys(value for scope in scopes for value in scope.captured))
    types = [
        a.type.with_shape(common_shape(a.type.shape, b.type.shape)) for a, b in zip(*results, strict=True)
    ]
    first, second = (
        scope.builder.finish(list(map(scope.brought_in, captured)), outputs)
        for scope, outputs in zip(scopes, results, strict=True)
    )
    tensors = outer.builder.apply_many(
        "IF", [reshaped(condition, (1,)), *captured], types, then_branch=first, else_branch=second
    )
    return with_tensors([pair[0] for pair in alike], tensors)


def _alike(items: Sequence[Item], scopes: Sequence[Scope]) -> Sequence[Value | Packed]:
    """What may take each other's place: all tensors, or all sequences in one layout."""
    sequences = [each for each in items if not isinstance(each, Value)]
    if len(sequences) < len(items):
        return list(map(as_tensor, items))
    return all_packed(sequences, [scope.builder for scope in scopes])


@dataclass(frozen=True, slots=True)
class _Round:
    proceed: Value
    carried: Sequence[Value]
    scanned: Sequence[Value]
    settled: bool = True
    """False if the body has learnt more about the sequences that it carries, and must be converted again."""


_Body = Callable[[Scope, Value, Value, Sequence[Value]], _Round]
"""Converts one round, given its number, the last round's condition and the carried values."""


def _looped(
    outer: Scope, count: Value | None, proceed: Value | None, initial: Sequence[Value], body: _Body
) -> list[Value]:
    """The last carried values, and then each round's scanned values, stacked."""
    shapes = [value.type.shape for value in initial]
    proceed = proceed or outer.builder.constant(True, Kind.BOOL)
    state = [outer.builder.constant(0), reshaped(proceed, ()), *initial]
    while True:  # Until the body keeps all that is assumed about the shapes that it carries.
        scope = outer.nested()
        types = [value.type.with_shape(shape) for value, shape in zip(state, [(), (), *shapes], strict=True)]
        number, going, *carried = inputs = list(map(scope.builder.input, types))
        result = body(scope, number, going, carried)
        kept = [
            common_shape(shape, value.type.shape) for shape, value in zip(shapes, result.carried, strict=True)
        ]
        if kept == shapes and result.settled:
            break
        shapes = kept
    outputs = [number + 1, reshaped(result.proceed, ()), *result.carried]
    limit = reshaped(count, ()) if count else outer.builder.constant(2**63 - 1)
    is_counted = count and proceed.number and (result.proceed is going or result.proceed.number)
    sources = [*zip(initial, carried, strict=True), *scope.captured.items()]
    stacks = [_blank_stack(limit, each, sources) if is_counted else None for each in result.scanned]
    for value, stack in zip(result.scanned, stacks, strict=True):
        if stack:  # The loop then keeps its shapes, so a device can run it whole.
            state.append(stack)
            types.append(stack.type)
            inputs.append(scope.builder.input(stack.type))
            outputs.append(inputs[-1].apply("UPDATE_ND", reshaped(number, (1,)), value))
            continue
        # It is piled up flat, beside the shape of the latest.
        state += [
            outer.builder.constant([], value.kind),
            outer.builder.constant([extent or 0 for extent in _known_shape(value)]),
        ]
        types += [value.type.with_shape((None,)), state[-1].type]
        inputs += map(scope.builder.input, types[-2:])
        outputs += [joined([inputs[-2], reshaped_by(value, (-1,))], 0), shape(value)]
    operands = [*state, limit, *scope.captured]
    inputs += [scope.builder.input(limit.type), *scope.captured.values()]
    condition = _condition(
        GraphBuilder(outer.builder.allowance), outer, [value.type for value in inputs], len(state)
    )
    rounds, _, *last = outer.builder.apply_many(
        "WHILE", operands, types, condition=condition, body=scope.builder.finish(inputs, outputs)
    )
    rest = iter(last[len(initial) :])
    stacked = (
        next(rest) if stack else _stacked(rounds, next(rest), next(rest), value)
        for value, stack in zip(result.scanned, stacks, strict=True)
    )
    return [*last[: len(initial)], *stacked]


def _blank_stack(rounds: Value, scanned: Value, sources: Sequence[tuple[Value, Value]]) -> Value | None:
    """Room for a value of every round, if its shape shows in the loop's operands.

    `sources` has each operand, and what stands for it in the body.
    """
    places = {
        dim: (outside, axis)
        for outside, inside in sources
        for axis, dim in enumerate(inside.known_dims or ())
    }
    extents = [rounds.apply("MAXIMUM", 0)]
    for dim in scanned.dims:
        if isinstance(dim, int):
            extents.append(rounds.like(dim))
        elif all(each in places for each in stretched_from(dim)):
            parts = [extent(*places[each]) for each in stretched_from(dim)]
            extents.append(reduce(lambda a, b: a.test("EQUAL", 1).select(b, a), parts))
        else:
            return None
    zero, type_ = rounds.builder.constant(0, scanned.type.with_shape(())), scanned.type
    dims = joined([expanded(each, 0) for each in extents], 0)
    return rounds.builder.apply("FILL", zero, to=type_.with_shape((None, *_known_shape(scanned))), shape=dims)


def _known_shape(value: Value) -> tuple[int | None, ...]:
    return tuple(dim if isinstance(dim, int) else None for dim in value.dims)


def _condition(builder: GraphBuilder, outer: Scope, types: Sequence[TensorType], limit_at: int) -> Graph:
    builder.origin = outer.builder.origin
    number, going, *_ = inputs = list(map(builder.input, types))
    return builder.finish(
        inputs, [expanded(number.test("LESS", inputs[limit_at]).apply("LOGICAL_AND", going), 0)]
    )


def _stacked(rounds: Value, pile: Value, each: Value, like: Value) -> Value:
    type_ = like.type.with_shape((None, *_known_shape(like)))
    return pile.builder.apply_many("RESHAPE", [pile], [type_], shape=joined([expanded(rounds, 0), each], 0))[
        0
    ]


def _loop(op: Operator) -> list[Item]:
    given = [op.scope.item(name) for name in op.node.input[2:]]
    initial = [_alike([each], [op.scope])[0] for each in given]

    def body(scope: Scope, number: Value, going: Value, carried: Sequence[Value]) -> _Round:
        before = with_tensors(initial, carried)
        proceed, *outputs = scope.call(op["body"], [number, going, *before])
        after = [_alike(pair, [scope] * 2)[1] for pair in zip(before, outputs[: len(before)], strict=True)]
        settled = True
        for at, (old, new) in enumerate(zip(initial, after, strict=True)):
            if isinstance(old, Packed) and isinstance(new, Packed) and old.layout != new.layout:
                initial[at], settled = replace(old, layout=new.layout), False
        return _Round(
            as_tensor(proceed), tensors_of(after), list(map(as_tensor, outputs[len(before) :])), settled
        )

    tensors = tensors_of(initial)
    results = _looped(op.scope, op.optional(0), op.optional(1), tensors, body)
    return [*with_tensors(initial, results), *results[len(tensors) :]]


def _scan(op: Operator) -> list[Value]:
    """Before opset 9 every operand has a batch as its first axis, which takes a loop of its own."""
    if op.version >= 9:
        return _scanned(op, op.scope, op.inputs)
    support(not op.optional(0), "Scan with sequence_lens")
    operands = [op.input(at) for at in range(1, len(op.node.input))]

    def body(scope: Scope, number: Value, going: Value, carried: Sequence[Value]) -> _Round:
        return _Round(going, [], _scanned(op, scope, _rows(scope, operands, number)))

    return _looped(op.scope, extent(operands[-1], 0), None, [], body)


def _rows(scope: Scope, outer: Sequence[Value], number: Value) -> list[Value]:
    return [scope.brought_in(each).apply("GATHER", number) for each in outer]


def _scanned(op: Operator, outer: Scope, operands: Sequence[Value]) -> list[Value]:
    count = op["num_scan_inputs"]
    require(0 < count <= len(operands), f"it cannot scan {count} of {len(operands)} inputs")
    initial, directions = operands[:-count], "scan_input_directions" if op.version >= 9 else "directions"

    def setting(name: str, at: int) -> int:
        return int(op[name][at]) if op[name] else 0

    def turned(sequence: Value, backwards: int) -> Value:
        return sliced(sequence, {0: slice(None, None, -1)}) if backwards else sequence

    sequences = [
        turned(moved_axis(each, setting("scan_input_axes", at), 0), setting(directions, at))
        for at, each in enumerate(operands[-count:])
    ]

    def body(scope: Scope, number: Value, going: Value, carried: Sequence[Value]) -> _Round:
        outputs = list(map(as_tensor, scope.call(op["body"], [*carried, *_rows(scope, sequences, number)])))
        return _Round(going, outputs[: len(carried)], outputs[len(carried) :])

    results = _looped(outer, extent(sequences[0], 0), None, initial, body)
    stacks = (
        moved_axis(turned(each, setting("scan_output_directions", at)), 0, setting("scan_output_axes", at))
        for at, each in enumerate(results[len(initial) :])
    )
    return [*results[: len(initial)], *stacks]


CONVERTERS: dict[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
