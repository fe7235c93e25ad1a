"""IF and WHILE, whose subgraphs are attributes."""

from collections.abc import Sequence

from nnsched.core.errors import BadDataError, DeadlineError, require
from nnsched.core.levels import L4, FeatureLevel
from nnsched.graph.graph import Graph
from nnsched.graph.types import NNAPI_KINDS, Array, Kind, Shape, TensorType
from nnsched.ops.calls import work
from nnsched.ops.inference import with_shapes
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types

_TYPICAL_ITERATIONS = 10


def _check_alike(what: str, inner: Sequence[TensorType], outer: Sequence[TensorType | None]) -> None:
    require(len(inner) == len(outer), f"{what} must number {len(outer)}, not {len(inner)}")
    for position, (own, given) in enumerate(zip(inner, outer, strict=True)):
        alike = given and (own.kind, own.quantization) == (given.kind, given.quantization)
        require(alike, f"{what} differ in type at position {position}: {own} against {given}")


def _check_condition(type_: TensorType) -> None:
    single = not type_.is_static or type_.size == 1
    require(type_.kind is Kind.BOOL and single, f"the condition must be one boolean, not {type_}")


def _result_shapes(graph: Graph, shapes: Sequence[Shape]) -> list[Shape]:
    try:
        graph = with_shapes(graph, shapes)
    except BadDataError:  # It may never run with these shapes; if it does, it fails then.
        return [None] * len(graph.outputs)
    return [type_.shape for type_ in graph.types(graph.outputs)]


def common_shape(first: Shape, second: Shape) -> Shape:
    """What is known of a tensor that has one of these shapes."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _level(call: Call) -> FeatureLevel | None:
    return L4 if all(type_ and type_.kind in NNAPI_KINDS for type_ in (*call.inputs, *call.outputs)) else None


def _total_work(graph: Graph) -> int:
    return sum(work(graph, operation) or 0 for operation in graph.operations)


def _check_if(call: Call) -> None:
    _check_condition(call.input())
    for name in ("then_branch", "else_branch"):
        _check_alike(f"the inputs of {name}", call[name].types(call[name].inputs), call.inputs[1:])
        _check_alike(f"the outputs of {name}", call[name].types(call[name].outputs), call.outputs)


def _if_shapes(call: Call) -> list[Shape]:
    _check_condition(call.input())
    shapes = [call.shape(position) for position in range(1, len(call.inputs))]
    branches = _result_shapes(call["then_branch"], shapes), _result_shapes(call["else_branch"], shapes)
    return list(map(common_shape, *branches))


def _if(call: Call, condition: Array, *values: Array) -> list[Array]:
    assert call.environment
    return call.environment.run(call["then_branch" if condition.item() else "else_branch"], values)


def _check_while(call: Call) -> None:
    condition, body = call["condition"], call["body"]
    carried = len(body.outputs)
    require(len(call.outputs) <= carried <= len(call.inputs), f"the body cannot have {carried} outputs")
    require(len(condition.outputs) == 1, "the condition must have one output")
    _check_condition(*condition.types(condition.outputs))
    _check_alike("the condition's inputs", condition.types(condition.inputs), call.inputs)
    _check_alike("the body's inputs", body.types(body.inputs), call.inputs)
    _check_alike("the body's outputs", body.types(body.outputs), call.inputs[:carried])
    _check_alike("the outputs", call.outputs, call.inputs[: len(call.outputs)])


def _while_shapes(call: Call) -> list[Shape]:
    shapes = [call.shape(position) for position in range(len(call.inputs))]
    results = _result_shapes(call["body"], shapes)
    if results == shapes[: len(results)]:
        return results[: len(call.outputs)]
    return [None] * len(call.outputs)  # One shape that changes may change any other a round later.


def _while(call: Call, *initial: Array) -> list[Array]:
    assert call.environment
    run, timeout, clock = call.environment.run, call.environment.loop_timeout, call.environment.clock
    values, end = list(initial), clock() + timeout
    while True:
        (proceed,) = run(call["condition"], values)
        require(proceed.size == 1, "the condition must be one boolean")
        if clock() > end:
            raise loop_timed_out(timeout)
        if not proceed.item():
            return values[: len(call.outputs)]
        carried = run(call["body"], values)
        values[: len(carried)] = carried


def loop_timed_out(timeout: float) -> DeadlineError:
    return DeadlineError(f"a WHILE loop was still running after its loop timeout of {timeout:g} s")


SIGNATURES = (
    Signature(
        name="IF",
        inputs="condition values*",
        attrs={"then_branch": Attr(Param.GRAPH), "else_branch": Attr(Param.GRAPH)},
        outputs=None,
        types=[Types((), (), L4)],
        forms=[Form("condition then_branch else_branch values", L4)],
        nnapi_max_rank=None,
        check=_check_if,
        level=_level,
        shapes=_if_shapes,
        reference=_if,
        work=lambda call: (_total_work(call["then_branch"]) + _total_work(call["else_branch"])) // 2,
    ),
    Signature(
        name="WHILE",
        inputs="values*",
        attrs={"condition": Attr(Param.GRAPH), "body": Attr(Param.GRAPH)},
        outputs=None,
        types=[Types((), (), L4)],
        forms=[Form("condition body values", L4)],
        nnapi_max_rank=None,
        check=_check_while,
        level=_level,
        shapes=_while_shapes,
        reference=_while,
        work=lambda call: _TYPICAL_ITERATIONS * (_total_work(call["condition"]) + _total_work(call["body"])),
    ),
)
