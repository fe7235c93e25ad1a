"""Chooses the outputs of an operation that is built in code: how many, and of which types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nnsched.core.errors import require
from nnsched.core.numbers import plain_number
from nnsched.graph.graph import Graph
from nnsched.graph.types import Kind, TensorType
from nnsched.model import literals
from nnsched.ops.calls import check_call, is_concrete, kinds_match, output_types
from nnsched.ops.numeric import normalized_axis
from nnsched.ops.signature import Call, Signature

WISHES = ("outputs", "dtype", "scale", "zero_point")
"""The keywords by which the user overrides a choice."""

_MAX_OUTPUTS = 65_536


def infer_outputs(signature: Signature, call: Call, wishes: Mapping[str, Any]) -> tuple[TensorType, ...]:
    """The outputs of a call that has none yet. It is checked as far as its shapes are known."""
    count = plain_number(wishes["outputs"]) if "outputs" in wishes else _usual_count(signature, call)
    require(isinstance(count, int) and 0 < count <= _MAX_OUTPUTS, f"it cannot have {count!r} outputs")
    outputs = (_output_type(signature, call, at, _wishes_for(wishes, at, count)) for at in range(count))
    call = replace(call, outputs=tuple(outputs))
    check_call(signature, call)
    return output_types(signature, call) if is_concrete(call) else call.outputs


def kind_at(kinds: tuple[Kind, ...], position: int) -> Kind:
    """An operand's kind in a row of a signature, whose last kind repeats."""
    return kinds[min(position, len(kinds) - 1)]


def _usual_count(signature: Signature, call: Call) -> int:
    if signature.outputs:
        return signature.outputs[0]
    if subgraph := _deciding_subgraph(call):
        return len(subgraph.outputs)
    match signature.name, call.attrs, call.inputs:
        case "SPLIT", {"num_splits": int(count)}, _:
            return count
        case "SPLIT_V", {"size_splits": tuple(sizes)}, _:
            return len(sizes)
        case "UNPACK", {"axis": int(axis)}, (TensorType(shape=tuple(shape)),):
            return shape[normalized_axis(axis, len(shape))] or 1
    return 1  # Checking the call then says what is missing.


def _wishes_for(wishes: Mapping[str, Any], position: int, count: int) -> dict[str, Any]:
    lists = {key: value for key, value in wishes.items() if isinstance(value, list | tuple)}
    for key, values in lists.items():
        require(len(values) == count, f"{key} must have one entry for each of {count} outputs")
    return {**wishes, **{key: values[position] for key, values in lists.items()}}


def _deciding_subgraph(call: Call) -> Graph | None:
    """An IF's branch or a WHILE's body, whose outputs are like the operation's own."""
    graphs = [call.attrs.get(name) for name in ("then_branch", "body")]
    return next((graph for graph in graphs if isinstance(graph, Graph)), None)


def _output_type(signature: Signature, call: Call, position: int, wishes: Mapping[str, Any]) -> TensorType:
    """Unless told otherwise, an output is quantised like the first input of its kind."""
    if (subgraph := _deciding_subgraph(call)) and position < len(subgraph.outputs):
        return subgraph.tensors[subgraph.outputs[position]].type.with_shape(None)
    inputs = [type_ for type_ in call.inputs if type_]
    if wishes.get("dtype") is None:
        kind = _usual_kind(signature, call, position)
    else:
        kind = literals.kind_from(wishes["dtype"], scaled=bool(wishes.get("scale")))
    if not kind.is_quantized:
        require(not wishes.get("scale"), f"{kind} takes no scale; name an integer dtype")
        return TensorType(kind, None)
    if "scale" in wishes:
        return literals.type_from(kind, None, wishes["scale"], wishes.get("zero_point", 0))
    like = next((type_ for type_ in inputs if type_.kind is kind), TensorType(kind, None))
    require(like.scale or like.channels, f"its {kind} output needs scale=")
    require("zero_point" not in wishes, "zero_point= needs scale= beside it")
    return like.with_shape(None)


def _usual_kind(signature: Signature, call: Call, position: int) -> Kind:
    """That of the first input where the signature allows it, or else the first that it does allow."""
    first = next((type_.kind for type_ in call.inputs if type_), Kind.FLOAT32)
    rows = [row for row in signature.types if row.outputs and kinds_match(row.inputs, call.inputs)]
    allowed = [kind_at(row.outputs, position) for row in rows]
    return first if first in allowed or not allowed else allowed[0]
