"""What a device's feature level keeps it from running."""

from nnsched.core.levels import FeatureLevel
from nnsched.graph.graph import Graph, Operation
from nnsched.ops.calls import feature_level


def beyond_level(graph: Graph, operation: Operation, level: FeatureLevel) -> str | None:
    """Why no NNAPI driver of this level could be shown the operation."""
    needed = feature_level(graph, operation)
    if needed is None:
        return "NNAPI has no such operation for these types, ranks and attributes"
    if needed > level:
        return lacks("it", needed, level)
    if level < FeatureLevel.HIDL_1_2:
        types = graph.types((*operation.reads, *operation.outputs))
        if any(0 in (type_.shape or ()) for type_ in types):
            return lacks("a zero-sized tensor", FeatureLevel.HIDL_1_2, level)
    return None


def lacks(feature: str, needed: FeatureLevel, level: FeatureLevel) -> str:
    return f"{feature} needs feature level {needed:d}, and the device has {level:d}"
