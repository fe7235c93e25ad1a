"""How much work of each class an operation is. Only shapes and types count, so nothing is compiled."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nnsched.devices.cost.work import Amounts, Work
from nnsched.graph.graph import Graph, Operation
from nnsched.kernels.cpu.lowering import native_kinds
from nnsched.memory.preference import round_up
from nnsched.ops.calls import call_of, is_concrete
from nnsched.ops.families.convolution import geometry
from nnsched.ops.families.transformer import attention_geometry
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call, largest_operand


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


_CONVOLUTIONS = _kinds("CONV_2D DEPTHWISE_CONV_2D GROUPED_CONV_2D")
_LAYERS = _CONVOLUTIONS | _kinds("FULLY_CONNECTED BATCH_MATMUL TRANSPOSE_CONV_2D")
_RESHAPES = _kinds("RESHAPE SQUEEZE EXPAND_DIMS BITCAST")
_COPIES = _kinds(
    "BROADCAST_TO CONCATENATION EMBEDDING_LOOKUP GATHER PACK PAD PAD_V2 RESIZE_NEAREST_NEIGHBOR SLICE "
    "SPLIT SPLIT_V STRIDED_SLICE TILE UNPACK DEPTH_TO_SPACE SPACE_TO_DEPTH BATCH_TO_SPACE_ND "
    "SPACE_TO_BATCH_ND DYNAMIC_UPDATE_SLICE FILL GATHER_ND MIRROR_PAD ZEROS_LIKE"
)
_SHUFFLES = _kinds("CHANNEL_SHUFFLE REVERSE")
_CURVES = _kinds("ATAN2 COS ELU EXP GELU LOG LOG_SOFTMAX LOGISTIC POW SIN SOFTMAX TANH")
_FUSING = _kinds("ADD ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC RELU RELU1 RELU6 RELU_0_TO_1 TANH")
_REDUCTIONS = "POOL_2D", "MEAN", "REDUCE_", "ARGM"
_NORMALIZATIONS = "SOFTMAX", "NORMALIZATION"
_LANES = 8
"""Channels are computed in whole vectors."""
_UNKNOWN = {Work.OPERATIONS: 1, Work.ELEMENTS: 4096}
"""Stands for work that only a run will tell."""


@dataclass(frozen=True, slots=True)
class Workload:
    alone: Amounts
    host: Operation | None
    """The layer that the operation fuses into, if the two are in one step."""
    fused: Amounts


def workloads(graph: Graph) -> dict[Operation, Workload]:
    """That of an IF or WHILE leaves out its subgraphs."""
    native, hosts, found = native_kinds(), _hosts(graph), {}
    for operation in graph.operations:
        call = call_of(graph, operation)
        if operation.subgraphs or not is_concrete(call) or not all(each.is_static for each in call.outputs):
            found[operation] = Workload(_UNKNOWN, None, _UNKNOWN)
            continue
        alone = _amounts(operation.kind, call, native)
        fused = {
            Work.FUSED_ELEMENTS: call.output.size,
            Work.CURVED_ELEMENTS: alone.get(Work.CURVED_ELEMENTS, 0),
        }
        host = hosts.get(operation)
        found[operation] = Workload(alone, host, fused if host else alone)
    return found


def _hosts(graph: Graph) -> Mapping[Operation, Operation]:
    """A layer takes in the padding before it and the activations and sums after it, if none is shared."""
    uses = Counter([*graph.outputs, *(index for each in graph.operations for index in each.reads)])
    layers: dict[int, Operation] = {}
    pads: dict[int | None, Operation] = {}
    hosts = {}
    for operation in graph.operations:
        result = operation.outputs[0]
        if operation.kind in _CONVOLUTIONS and (pad := pads.get(operation.inputs[0])):
            hosts[pad] = operation
        layer = operation if operation.kind in _LAYERS else None
        if operation.kind in _FUSING and (before := [index for index in operation.reads if index in layers]):
            hosts[operation] = layer = layers[max(before)]
        if uses[result] == 1 and layer:
            layers[result] = layer
        elif uses[result] == 1 and operation.kind == "PAD":
            pads[result] = operation
    return hosts


def _amounts(kind: str, call: Call, native: Collection[str]) -> Amounts:
    work, elements = signature_of(kind).work(call), largest_operand(call)
    if kind in _RESHAPES or not work:
        return {}
    if kind not in native:
        return {
            Work.INTERPRETED_OPERATIONS: 1,
            Work.INTERPRETED_ELEMENTS: min(work, elements),
            Work.FLOAT_PRODUCTS: max(work - elements, 0),
        }
    curves = {Work.CURVED_ELEMENTS: elements} if kind in _CURVES else {}
    return {Work.OPERATIONS: 1, **curves, **_native_amounts(kind, call, work)}


def _native_amounts(kind: str, call: Call, work: int) -> Amounts:
    if kind in _LAYERS:
        return _layer_amounts(kind, call, work)
    if "LSTM" in kind:
        return {Work.FLOAT_PRODUCTS: work, Work.CURVED_ELEMENTS: 5 * call.output.size}
    if kind == "ATTENTION":
        scores = math.prod(attention_geometry(call).scores_shape)
        return {
            Work.FLOAT_PRODUCTS: work,
            Work.CURVED_ELEMENTS: scores,
            Work.SHUFFLED_ELEMENTS: call.output.size,
        }
    if kind in _SHUFFLES or (kind == "TRANSPOSE" and call.shape()[-1:] != call.output.extents[-1:]):
        return {Work.SHUFFLED_ELEMENTS: call.output.size}
    if kind in _COPIES or kind == "TRANSPOSE":
        return {Work.COPIED_BYTES: sum(each.nbytes for each in call.outputs)}
    if any(part in kind for part in _REDUCTIONS):
        return {Work.REDUCED_ELEMENTS: work}
    if kind.endswith(_NORMALIZATIONS):
        return {Work.REDUCED_ELEMENTS: 2 * call.output.size, Work.ELEMENTS: call.output.size}
    return {Work.ELEMENTS: work}


def _layer_amounts(kind: str, call: Call, work: int) -> Amounts:
    weights, quantized = call.input(1), call.input().kind.is_quantized
    products, channels = Work.FLOAT_PRODUCTS, call.output.extents[-1]
    if quantized:
        products = Work.UNSIGNED_PRODUCTS if weights.zero_point else Work.SIGNED_PRODUCTS
    if kind in _CONVOLUTIONS:
        shape = geometry(call)
        channels, sweeps = shape.group_outputs, (shape.down, shape.across)
        if shape.groups > 1 and shape.group_inputs == channels == 1:
            products, channels = Work.DEPTHWISE_PRODUCTS, shape.groups
        elif all((each.taps, each.stride, each.dilation) == (3, 1, 1) for each in sweeps):
            saves = weights.kind.is_float and min(shape.group_inputs, channels) >= 2 * _LANES
            products = Work.FLOAT_3X3_PRODUCTS if saves else products
    waste = 1 if kind == "TRANSPOSE_CONV_2D" else round_up(channels, _LANES) / channels
    return {
        products: work * waste,
        Work.QUANTIZED_SUMS if quantized else Work.FLOAT_SUMS: call.output.size * waste,
        Work.WEIGHT_BYTES: weights.nbytes,
    }
