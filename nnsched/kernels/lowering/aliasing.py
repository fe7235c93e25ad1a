"""Which tensors can lie inside others, so that reshapes and most concatenations move nothing."""

import math

from nnsched.graph.graph import Graph
from nnsched.graph.sizes import same
from nnsched.ops.calls import call_of
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Call, Trait

RESHAPES = kinds_with(Trait.RESHAPE) | {"BITCAST"}


JOINS = ("CONCATENATION", "PACK")


def joined_axis(call: Call) -> int:
    return int(call["axis"] % len(call.output.extents))


def homes_of(graph: Graph, fixed: set[int]) -> dict[int, tuple[int, int]]:
    """Tensors that are best written inside a later one: that one, and the offset."""
    homes: dict[int, tuple[int, int]] = {}
    movable = {index for operation in graph.operations for index in operation.outputs} - fixed
    for operation in reversed(graph.operations):
        result = operation.outputs[0]
        home, offset = homes.get(result, (result, 0))
        if operation.kind in JOINS:
            call = call_of(graph, operation)
            if not same(math.prod(call.output.extents[: joined_axis(call)]), 1):
                continue
            if any(needs_requantization(call, at) for at in range(len(call.inputs))):
                continue
        elif operation.kind not in RESHAPES or (home == result and result not in fixed):
            continue
        for index in operation.reads:
            if index in movable:
                homes.setdefault(index, (home, offset))
            offset += graph.tensors[index].type.nbytes
    return homes
