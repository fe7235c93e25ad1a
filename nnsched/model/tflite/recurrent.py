"""Recurrent layers. The file's overwrite their state in place; the graph's give the next as outputs."""

from dataclasses import dataclass, replace
from typing import Any

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.tflite.node import Node
from nnsched.ops.registry import signature_of


@dataclass(frozen=True, slots=True)
class _Layout:
    states: tuple[int, ...]
    """The slots of the inputs that the operator overwrites."""
    outputs: str
    """The order of the operation's outputs."""


_LAYOUTS = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _Layout((35, 36, 37, 38), "results states"),
    "BIDIRECTIONAL_SEQUENCE_RNN": _Layout((4, 8), "results states"),
    "LSTM": _Layout((18, 19), "scratch states results"),
    "QUANTIZED_LSTM": _Layout((18, 19), "states results"),
    "RNN": _Layout((4,), "states results"),
    "SVDF": _Layout((4,), "states results"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _Layout((18, 19), "results states"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _Layout((4,), "results states"),
}


def convert(node: Node) -> None:
    scope, is_integer_lstm = node.scope, node.name.endswith("LSTM") and not node.is_float
    if node.option("kernel_type") or node.option("diagonal"):
        node.skip(f"{node.name} with the basic kernel or diagonal recurrent weights")
        return
    kind = "QUANTIZED_LSTM" if node.name == "LSTM" and is_integer_lstm else node.name
    signature, layout = signature_of(kind), _LAYOUTS[kind]
    inputs = [_input(node, slot) for slot in range(len(node.operator.inputs))]
    attrs = {name: value for name, value in node.operator.options.items() if name in signature.attrs}
    if is_integer_lstm:
        attrs |= _inner_scales(node)
    states = [scope.add(node.type(node.input(slot)).with_shape(None)) for slot in layout.states]
    parts = {
        "results": [scope.define(position) for position in node.operator.outputs],
        "states": states,
        "scratch": [scope.add(node.output_type.with_shape(None))],
    }
    node.emit(kind, inputs, [index for part in layout.outputs.split() for index in parts[part]], attrs)
    for slot, index in zip(layout.states, states, strict=True):
        if node.stored(slot).is_variable and node.position(slot) not in scope.subgraph.inputs:
            scope.bind(node.position(slot), index)


def _input(node: Node, slot: int) -> int | None:
    """Early converters wrote an empty tensor for an omitted one."""
    if not node.has(slot) or (slot and 0 in node.stored(slot).shape):
        return None
    index = node.weights(slot)
    type_, value = node.type(index), node.value(index)
    if node.is_float:
        return node.as_float(index) if slot else index
    if value is not None and (type_.kind, type_.zero_point) == (Kind.QINT8, 0):
        return node.scope.add(replace(type_, kind=Kind.QSYMM8), node.stored(slot).name, value)
    return index


def _inner_scales(node: Node) -> dict[str, Any]:
    """An integer LSTM keeps the scales inside its cell in five tensors that hold no data."""
    tensors = [node.scope.subgraph.tensors[position] for position in node.operator.intermediates]
    if len(tensors) != 5:
        node.lack(f"{node.name} in integers without a 16-bit cell")
        return {}
    *gates, hidden = (tensor.quantization for tensor in tensors)
    require(hidden.scales, "its hidden state has no scale")
    names = (f"{gate}_gate_scale" for gate in ("input", "forget", "cell", "output"))
    scales = {name: gate.scales[0] for name, gate in zip(names, gates, strict=True) if gate.scales}
    return {**scales, "hidden_scale": hidden.scales[0], "hidden_zero_point": hidden.zero_point}
