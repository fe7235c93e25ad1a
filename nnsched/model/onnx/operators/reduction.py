"""Operators that combine the elements along axes."""

from collections.abc import Callable

from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator, at_least_float32, widening
from nnsched.model.optimize.movement import cast, expanded, extent
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis

_OF_BOOLEANS = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}


def _reduced(op: Operator, kind: str, x: Value, *, keep: bool = False) -> Value:
    axes, idle, keep = op.argument("axes"), op["noop_with_empty_axes"], bool(op["keepdims"]) or keep
    named = axes if axes and axes.type.shape != (0,) else None if idle else range(x.rank)
    if named is None:
        return x
    if x.type.rank == 0:  # PyTorch lets a scalar have an axis, and ONNX Runtime ignores any.
        named = range(0)
    kind = _OF_BOOLEANS.get(kind, kind) if x.kind is Kind.BOOL else kind
    return x.reduced(kind, named, keep=keep)


def _reduction(
    kind: str, before: Callable[[Value], Value] = lambda x: x, after: str | None = None
) -> Converter:
    def convert(op: Operator) -> Value:
        result = _reduced(op, kind, before(op.input()))
        return cast(at_least_float32(result).apply(after), result.kind) if after else result

    return convert


def _log_sum_exp(op: Operator) -> Value:
    """Less the largest finite value, so that no exponential overflows."""
    x = at_least_float32(op.input())
    finite = x.apply("ABS").test("LESS", float("inf")).select(x, float("-inf"))
    peaks = (_reduced(op, "REDUCE_MAX", finite, keep=keep) for keep in (True, False))
    spread, peak = (each.test("GREATER", float("-inf")).select(each, 0) for each in peaks)
    return cast(_reduced(op, "REDUCE_SUM", (x - spread).apply("EXP")).apply("LOG") + peak, op.input().kind)


def _position(kind: str) -> Converter:
    def convert(op: Operator) -> Value:
        x, axis, last = op.input(), op["axis"], op["select_last_index"]
        found = (x.apply("REVERSE", axes=(axis,)) if last else x).apply(
            kind, to=Kind.INT64, axis=axis, to_scalar=True
        )
        found = extent(x, axis) - 1 - found if last else found
        return expanded(found, normalized_axis(axis, x.rank)) if op["keepdims"] else found

    return convert


def _cumulative_sum(op: Operator) -> Value:
    return op.input().apply(
        "CUMSUM", axis=op.input(1), exclusive=bool(op["exclusive"]), reverse=bool(op["reverse"])
    )


CONVERTERS: dict[str, Converter] = {
    "ReduceMean": _reduction("MEAN"),
    "ReduceSum": _reduction("REDUCE_SUM"),
    "ReduceProd": _reduction("REDUCE_PROD"),
    "ReduceMax": _reduction("REDUCE_MAX"),
    "ReduceMin": _reduction("REDUCE_MIN"),
    "ReduceL1": _reduction("REDUCE_SUM", lambda x: x.apply("ABS")),
    "ReduceL2": widening(_reduction("REDUCE_SUM", lambda x: x * x, "SQRT")),
    "ReduceSumSquare": widening(_reduction("REDUCE_SUM", lambda x: x * x)),
    "ReduceLogSum": widening(_reduction("REDUCE_SUM", after="LOG")),
    "ReduceLogSumExp": _log_sum_exp,
    "ArgMax": _position("ARGMAX"),
    "ArgMin": _position("ARGMIN"),
    "CumSum": _cumulative_sum,
}
