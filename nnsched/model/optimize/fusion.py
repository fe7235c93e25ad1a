"""The fusion that NNAPI's own operations can express: padding in a convolution, and a fused activation.

Any device can take the result. What only our kernels can fuse is in `kernels/lowering/epilogues.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.sizes import is_fixed
from nnsched.ops.calls import call_of, is_concrete
from nnsched.ops.families.convolution import geometry
from nnsched.ops.numeric import Activation
from nnsched.ops.registry import kinds_with, signature_of
from nnsched.ops.signature import Trait
from nnsched.ops.windows import Padding

_SIDES = "pad_top", "pad_bottom", "pad_left", "pad_right"
_WIDEST_MARGIN = 32
"""Kernels lay a convolution's padding out in memory, band by band, so a wider one is better left alone."""


def fused(graph: Graph) -> tuple[Graph, dict[Operation, list[Operation]]]:
    """The graph, with the same tensors, and for each new operation those that it stands for."""
    tensors, uses = list(graph.tensors), graph.uses()
    writers: dict[int, Operation] = {}  # These are keyed by their first output, and in running order.
    parts: dict[Operation, list[Operation]] = {}

    def private(index: int, kind: str | None = None) -> Operation | None:
        writer = writers.get(index) if uses[index] == 1 else None
        return writer if writer and kind in (None, writer.kind) and not writer.parameters else None

    def merge(merged: Operation, *old: Operation) -> Operation:
        parts[merged] = [part for each in old for part in parts.pop(each, [each])]
        for each in old:
            writers.pop(each.outputs[0], None)
        return merged

    def with_padding(layer: Operation) -> Operation:
        turn = private(layer.reads[0], "TRANSPOSE")
        order = turn.attrs.get("perm", ()) if turn else range(4)
        pad = private((turn or layer).reads[0], "PAD")
        if not pad or (margins := _margins(graph, layer, pad, order)) is None:
            return layer
        source = pad.reads[0]
        if turn:
            shape = tensors[source].type.shape
            tensors[layer.reads[0]] = Tensor(
                tensors[source].type.with_shape(shape and tuple(shape[at] for at in order))
            )
            source, writers[turn.outputs[0]] = turn.outputs[0], (moved := replace(turn, inputs=(source,)))
            parts[moved] = [turn]
        attrs = {name: value for name, value in layer.attrs.items() if name != "padding"} | margins
        return merge(replace(layer, inputs=(source, *layer.inputs[1:]), attrs=attrs), layer, pad)

    for operation in graph.operations:
        if operation.subgraphs:
            bodies = {
                name: fused(each)[0] for name, each in operation.attrs.items() if isinstance(each, Graph)
            }
            operation = merge(replace(operation, attrs={**operation.attrs, **bodies}), operation)
        elif operation.kind in kinds_with(Trait.CONVOLUTION):
            operation = with_padding(operation)
        elif operation.kind in Activation.__members__:
            host = private(operation.reads[0])
            if host and _takes_activation(graph, host, operation):
                attrs = {**host.attrs, "activation": int(Activation[operation.kind])}
                operation = merge(replace(host, outputs=operation.outputs, attrs=attrs), host, operation)
        writers[operation.outputs[0]] = operation
    return replace(graph, tensors=tuple(tensors), operations=tuple(writers.values())), parts


def _margins(graph: Graph, layer: Operation, pad: Operation, order: Sequence[int]) -> dict[str, int] | None:
    """The convolution's padding with the PAD's added, if that pads only its image's rows and columns."""
    (source, padded), call = graph.types((pad.reads[0], *pad.outputs)), call_of(graph, layer)
    if layer.parameters or call["nchw"] or len(order) != 4 or len(pad.attrs["paddings"]) != 4:
        return None
    batch, down, across, channels = (pad.attrs["paddings"][axis] for axis in order)
    if not is_fixed(*batch, *down, *across, *channels):
        return None
    if any((*batch, *channels)) or max(*down, *across) > _WIDEST_MARGIN:
        return None
    if 0 in (source.shape or ()) or source.quantization != padded.quantization:
        return None
    own = [call[side] for side in _SIDES]
    if call["padding"] == Padding.SAME:
        if not is_concrete(call):
            return None
        own = [
            amount
            for sweep in (geometry(call).down, geometry(call).across)
            for amount in (sweep.before, sweep.after)
        ]
    return {side: first + more for side, first, more in zip(_SIDES, own, (*down, *across), strict=True)}


def _takes_activation(graph: Graph, host: Operation, activation: Operation) -> bool:
    """A recurrent layer has an `activation` too, but inside its cell."""
    signature, (before, after) = (
        signature_of(host.kind),
        graph.types((*host.outputs[:1], *activation.outputs)),
    )
    has_one = "activation" in signature.attrs and signature.traits & (
        Trait.LAYER | Trait.POOL | Trait.ELEMENTWISE
    )
    is_real = before.kind.is_float or before.kind.is_quantized
    return bool(
        has_one and is_real and not host.attrs.get("activation") and before.quantization == after.quantization
    )
