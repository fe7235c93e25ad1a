"""What a device's feature level keeps it from running."""

from dataclasses import replace

from nnsched.core.levels import Feature, FeatureLevel, lacks
from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.ops.calls import feature_level


def beyond_level(graph: Graph, operation: Operation, level: FeatureLevel) -> str | None:
    """Why no NNAPI driver of this level could be shown the operation."""
    needed = feature_level(graph, operation)
    if needed is None:
        if _only_rescales(graph, operation):
            return f"NNAPI's {operation.kind} must keep the scale and zero point of its input"
        if operation.kind == "FULLY_CONNECTED" and graph.tensors[operation.reads[1]].type.channels:
            return "NNAPI's FULLY_CONNECTED takes weights with one scale, not per-channel weights"
        return "NNAPI has no such operation for these types, ranks and attributes"
    if needed > level:
        return lacks("it", needed, level)
    if not Feature.EMPTY_TENSORS.exists_at(level):
        types = graph.types((*operation.reads, *operation.outputs))
        if any(0 in (type_.shape or ()) for type_ in types):
            return Feature.EMPTY_TENSORS.refusal(level)
    return None


def _only_rescales(graph: Graph, operation: Operation) -> bool:
    """Whether NNAPI would have the operation if its output were quantised as its input is."""
    if not operation.reads or len(operation.outputs) != 1:
        return False
    source, result = graph.types((operation.reads[0], *operation.outputs))
    if not source.kind.is_quantized or source.kind is not result.kind:
        return False
    tensors = (*graph.tensors, Tensor(source.with_shape(result.shape)))
    kept = replace(operation, outputs=(len(graph.tensors),))
    return feature_level(replace(graph, tensors=tensors), kept) is not None
