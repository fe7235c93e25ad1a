"""How much work of each class an operation is. Only shapes and types count, so nothing is compiled."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from nnsched.devices.cost.work import Amounts, Work
from nnsched.graph.graph import Graph, Operation
from nnsched.kernels.cpu.lowering import native_kinds
from nnsched.kernels.lowering.aliasing import RESHAPES
from nnsched.kernels.lowering.epilogues import with_epilogues
from nnsched.kernels.lowering.sites import is_workable, site_of
from nnsched.memory.preference import round_up
from nnsched.model.optimize.fusion import fused
from nnsched.ops.calls import call_of, is_concrete
from nnsched.ops.families.convolution import geometry
from nnsched.ops.families.transformer import attention_geometry
from nnsched.ops.registry import kinds_with, signature_of
from nnsched.ops.signature import Call, Trait, largest_operand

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
        inside = {
            Work.FUSED_ELEMENTS: call.output.size,
            Work.CURVED_ELEMENTS: alone.get(Work.CURVED_ELEMENTS, 0),
        }
        host = hosts.get(operation)
        found[operation] = Workload(alone, host, inside if host else alone)
    return found


def _hosts(graph: Graph) -> Mapping[Operation, Operation]:
    """For each operation that lowering would fuse into another, that one."""
    graph, parts = fused(graph)
    sites = (site for each in graph.operations if is_workable((site := site_of(graph, each)).call))
    layers = (
        layer
        for item in with_epilogues(list(sites), graph.uses())
        if isinstance(item, list)
        for layer in item
    )
    hosts: dict[Operation, Operation] = {}
    for group in (*([each] for each in parts), *(layer.operations for layer in layers)):
        host, *others = (part for each in group for part in parts.get(each, [each]))
        hosts |= dict.fromkeys(others, host)
    return hosts


def _amounts(kind: str, call: Call, native: Collection[str]) -> Amounts:
    work, elements = signature_of(kind).work(call), largest_operand(call)
    if kind in RESHAPES or not work:
        return {}
    if kind not in native:
        return {
            Work.INTERPRETED_OPERATIONS: 1,
            Work.INTERPRETED_ELEMENTS: min(work, elements),
            Work.FLOAT_PRODUCTS: max(work - elements, 0),
        }
    curves = {Work.CURVED_ELEMENTS: elements} if kind in kinds_with(Trait.TRANSCENDENTAL) else {}
    return {Work.OPERATIONS: 1, **curves, **_native_amounts(kind, call, work)}


def _native_amounts(kind: str, call: Call, work: int) -> Amounts:
    traits = signature_of(kind).traits
    if Trait.LAYER in traits:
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
    if Trait.SHUFFLE in traits or (kind == "TRANSPOSE" and call.shape()[-1:] != call.output.extents[-1:]):
        return {Work.SHUFFLED_ELEMENTS: call.output.size}
    if Trait.COPY in traits:
        return {Work.COPIED_BYTES: sum(each.nbytes for each in call.outputs)}
    if traits & (Trait.POOL | Trait.REDUCTION):
        return {Work.REDUCED_ELEMENTS: work}
    if Trait.NORMALIZATION in traits:
        return {Work.REDUCED_ELEMENTS: 2 * call.output.size, Work.ELEMENTS: call.output.size}
    return {Work.ELEMENTS: work}


def _layer_amounts(kind: str, call: Call, work: int) -> Amounts:
    weights, quantized = call.input(1), call.input().kind.is_quantized
    products, channels = Work.FLOAT_PRODUCTS, call.output.extents[-1]
    if quantized:
        products = Work.UNSIGNED_PRODUCTS if weights.zero_point else Work.SIGNED_PRODUCTS
    if kind in kinds_with(Trait.CONVOLUTION):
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
