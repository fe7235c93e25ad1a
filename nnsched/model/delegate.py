"""The forms in which TFLite's NNAPI delegate offers operations to a driver below feature level 30."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from nnsched.core.levels import Feature, FeatureLevel
from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.quantization import quantize
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.ops.numeric import Activation

_SHIFT = 128
_EXPANDED = Kind.FLOAT32, Kind.QUINT8, Kind.QINT8
_MADE_UNSIGNED = frozenset(
    (
        *("CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D", "TRANSPOSE_CONV_2D", "FULLY_CONNECTED"),
        *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SELECT"),
        *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
        *("RELU", "RELU1", "RELU6", "PRELU", "LOGISTIC", "TANH", "HARD_SWISH", "SOFTMAX", "L2_NORMALIZATION"),
        *(
            "AVERAGE_POOL_2D",
            "MAX_POOL_2D",
            "MEAN",
            "REDUCE_MAX",
            "REDUCE_MIN",
            "ARGMAX",
            "ARGMIN",
            "TOPK_V2",
        ),
        *("RESHAPE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "GATHER", "TILE", "SLICE", "STRIDED_SLICE"),
        *("PAD", "PAD_V2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        *("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
    )
)
"""The delegate has a list, which leaves out QUANTIZE, SPLIT and SQUEEZE among others."""


@dataclass(frozen=True, slots=True, eq=False)
class DelegatedGraph(Graph):
    """A graph from a .tflite file, or a part of one. An app reaches drivers through the delegate."""


@dataclass(frozen=True, slots=True)
class Offer:
    """A graph as a driver gets it. The tensors keep their indices, and the operations their origins."""

    graph: Graph
    parts: Mapping[Operation, Sequence[Operation]]
    """What stands for each operation that has another form."""


def delegated(graph: Graph) -> Graph:
    def with_delegated_bodies(operation: Operation) -> Operation:
        bodies = {name: delegated(each) for name, each in operation.attrs.items() if isinstance(each, Graph)}
        return replace(operation, attrs={**operation.attrs, **bodies}) if bodies else operation

    marked = DelegatedGraph(*(getattr(graph, each.name) for each in fields(Graph)))
    return replace(marked, operations=tuple(map(with_delegated_bodies, graph.operations)))


def forms_of(graph: Graph, operation: Operation, level: FeatureLevel) -> list[str]:
    """How the delegate changes the operation for a driver of this level, in words."""
    if Feature.SIGNED_8_BITS.exists_at(level) or not isinstance(graph, DelegatedGraph):
        return []
    forms = ["in unsigned 8-bit"] if _is_made_unsigned(graph, operation) else []
    if operation.kind == "HARD_SWISH" and graph.types(operation.reads)[0].kind in _EXPANDED:
        forms.append("as three MULs and an ADD")
    return forms


def _is_made_unsigned(graph: Graph, operation: Operation) -> bool:
    if operation.kind not in _MADE_UNSIGNED:
        return False
    data = operation.reads[1 if operation.kind == "SELECT" else 0]
    return graph.tensors[data].type.kind is Kind.QINT8


def offer(graph: Graph, level: FeatureLevel) -> Offer:
    """A signed tensor becomes unsigned for all its users, so one that has no such form must be withheld."""
    changed = [operation for operation in graph.operations if forms_of(graph, operation, level)]
    if not changed:
        return Offer(graph, {})
    tensors = list(graph.tensors)
    for index in {index for operation in changed for index in (*operation.reads, *operation.outputs)}:
        tensors[index] = _unsigned(tensors[index])

    def add(tensor: Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    parts: dict[Operation, Sequence[Operation]] = {}
    for operation in changed:
        if operation.kind == "HARD_SWISH":
            parts[operation] = _expanded(operation, tensors[operation.reads[0]].type, add)
        elif isinstance(value := operation.attrs.get("pad_value"), int | float):
            parts[operation] = [replace(operation, attrs={**operation.attrs, "pad_value": value + _SHIFT})]
        else:
            parts[operation] = [operation]
    operations = tuple(part for each in graph.operations for part in parts.get(each, [each]))
    return Offer(replace(graph, tensors=tuple(tensors), operations=operations), parts)


def flip_sign(stored: Array, out: Array) -> Array:
    """From signed bytes to the unsigned ones that stand for the same numbers, or back."""
    np.bitwise_xor(stored.view(np.uint8), _SHIFT, out=out.view(np.uint8))
    return out


def _unsigned(tensor: Tensor) -> Tensor:
    type_, value = tensor.type, tensor.value
    if type_.kind is not Kind.QINT8:
        return tensor
    type_ = replace(type_, kind=Kind.QUINT8, zero_point=type_.zero_point + _SHIFT)
    stored = None if value is None else flip_sign(value, np.empty(value.shape, np.uint8))
    return Tensor(type_, tensor.name, stored)


def _expanded(swish: Operation, source: TensorType, add: Callable[[Tensor], int]) -> list[Operation]:
    """half + half * gate, where half is x / 2 and gate is x / 3 clamped to [-1, 1]."""
    gate_type = half_type = product_type = source
    if source.kind.is_quantized:
        low, high = ((stored - source.zero_point) * source.scale for stored in (0, 255))
        shut, open_ = max(low / 3, -1), min(high / 3, 1)
        gate_type, half_type = _spanning(source, shut, open_), replace(source, scale=source.scale / 2)
        product_type = _spanning(source, 0, max(shut * low, open_ * high) / 2)

    def number(value: float) -> int:
        if source.kind.is_float:
            return add(Tensor(source.with_shape((1,)), value=np.full(1, value, source.dtype)))
        type_ = TensorType(source.kind, (1,), scale=value / 64)
        return add(Tensor(type_, value=quantize(np.full(1, value), type_)))

    (x,) = swish.reads
    gate, half, product = (add(Tensor(each)) for each in (gate_type, half_type, product_type))
    return [
        Operation("MUL", (x, number(1 / 3)), (gate,), {"activation": Activation.RELU1}, swish.origin),
        Operation("MUL", (x, number(1 / 2)), (half,), {}, swish.origin),
        Operation("MUL", (gate, half), (product,), {}, swish.origin),
        Operation("ADD", (half, product), swish.outputs, {}, swish.origin),
    ]


def _spanning(like: TensorType, low: float, high: float) -> TensorType:
    scale = (high - low) / 255
    return replace(like, scale=scale, zero_point=int(-low / scale))
