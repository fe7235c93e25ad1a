"""Converts a node whose input has a rank that only a run can tell, as after squeezing an open extent.

The node is converted for each rank that it can take, and IFs choose among those.
"""

from collections.abc import Callable, Sequence

from onnx import NodeProto

from nnsched.core.errors import BadDataError
from nnsched.graph.limits import MAX_RANK
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import UnsupportedError, as_bad_data, support
from nnsched.model.onnx.operators.control import Branch, branched
from nnsched.model.onnx.scope import Scope
from nnsched.model.onnx.sequences import Item
from nnsched.model.optimize.movement import shape
from nnsched.model.optimize.values import UnknownRankError, Value

_MAX_INPUTS = 2
"""The cases multiply."""


def for_any_rank(scope: Scope, node: NodeProto, convert: Branch, inputs: int = _MAX_INPUTS) -> Sequence[Item]:
    """`inputs` is how many more may have their ranks told apart."""
    items = {name: scope.item(name) for name in node.input if name}
    names = [name for name, item in items.items() if isinstance(item, Value) and item.known_dims is None]
    support(names and inputs, f"{node.op_type} on an unknown rank")

    def case(scope: Scope, rank: int) -> Sequence[Item]:
        inner = scope.inlined()
        inner.bind(names[0], _of_rank(scope.read(names[0]), rank))
        try:
            with as_bad_data():
                return convert(inner)
        except UnknownRankError:
            return for_any_rank(inner, node, convert, inputs - 1)

    ranks, failures = [], list[BadDataError]()
    for rank in range(MAX_RANK + 1):
        try:
            case(scope.nested(), rank)
            ranks.append(rank)
        except BadDataError as failure:
            failures.append(failure)
    if not ranks:
        raise next((each for each in failures if isinstance(each, UnsupportedError)), failures[2])
    return _chosen(scope, names[0], ranks, case)


def _of_rank(x: Value, rank: int) -> Value:
    """A run fails here if it has another."""
    return x.apply("RESHAPE", shape=shape(x).apply("RESHAPE", shape=(rank,)))


def _chosen(
    scope: Scope, name: str, ranks: Sequence[int], case: Callable[[Scope, int], Sequence[Item]]
) -> Sequence[Item]:
    """By halves, which keeps the nesting shallow."""
    if len(ranks) == 1:
        return case(scope, ranks[0])
    low, high = ranks[: len(ranks) // 2], ranks[len(ranks) // 2 :]
    return branched(
        scope,
        scope.read(name).apply("RANK", to=Kind.INT32).test("LESS", high[0]),
        lambda inner: _chosen(inner, name, low, case),
        lambda inner: _chosen(inner, name, high, case),
    )
