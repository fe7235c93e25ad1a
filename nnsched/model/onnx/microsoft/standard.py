"""Lets a converter hand its work to a standard operator."""

from collections.abc import Iterable, Sequence
from typing import Any

from onnx import helper

from nnsched.model.onnx.operator import Operator
from nnsched.model.optimize.values import Value

_OPSET = 21


def standard(
    op: Operator, kind: str, inputs: Sequence[Value | None], outputs: int = 1, **attrs: Any
) -> list[Value]:
    """The results of that operator on these values. An attribute of None is left out."""
    scope = op.scope.inlined(_OPSET)
    names = [f"{kind} input {at}" if value else "" for at, value in enumerate(inputs)]
    for name, value in zip(names, inputs, strict=True):
        if value:
            scope.bind(name, value)
    results = [f"{kind} output {at}" for at in range(outputs)]
    stated = {name: value for name, value in attrs.items() if value not in (None, [])}
    scope.convert_nodes([helper.make_node(kind, names, results, **stated)], own_origins=False)
    return list(map(scope.read, results))


def forwarded(op: Operator, names: Iterable[str]) -> dict[str, Any]:
    return {name: op[name] for name in names}
