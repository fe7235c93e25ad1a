"""Finds the outputs that could share an input's memory, as a decoder's cache can from token to token."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.sizes import agree, is_fixed
from nnsched.kernels.lowering.aliasing import RESHAPES, joined_axis
from nnsched.ops.calls import call_of
from nnsched.ops.families.joining import needs_requantization

_UPDATES = ("DYNAMIC_UPDATE_SLICE", "UPDATE_ND")
_LEAST_BYTES = 1024
"""Less is not worth the trouble. This also leaves out the inputs whose values are read as attributes."""


class InPlace(NamedTuple):
    """An output and an input, by position. The output is the input as it is, or patched, or made longer."""

    output: int
    input: int
    axis: int | None
    """If rows are appended, the axis along which."""


def in_place_pairs(graph: Graph) -> Iterator[InPlace]:
    uses, as_outputs = graph.uses(), Counter(graph.outputs)
    positions = {index: at for at, index in enumerate(graph.inputs)}
    writers = {operation.outputs[0]: operation for operation in graph.operations}
    # Attention alone can read a tensor that has spare room in it, and only as its key or value.
    attended = Counter(
        index for each in graph.operations if each.kind == "ATTENTION" for index in each.inputs[1:3]
    )
    for at, index in enumerate(graph.outputs):
        type_, writer = graph.tensors[index].type, writers.get(index)
        source = next(iter(writer.reads), -1) if writer else index
        is_small = is_fixed(type_.nbytes) and type_.nbytes < _LEAST_BYTES
        if source not in positions or as_outputs[index] > 1 or is_small:
            continue
        if writer is None or _changes_nothing(graph, writer):
            yield InPlace(at, positions.pop(source), None)
        elif uses[source] == 1 and writer.kind in _UPDATES:
            yield InPlace(at, positions[source], None)
        elif uses[source] == 1 and (axis := _growing_axis(graph, writer)) is not None:
            yield from [InPlace(at, positions[source], axis)] if uses[index] == 1 + attended[index] else []


def patched_in_place(body: Graph) -> set[int]:
    """The positions of the values that a loop's body only writes a part of, such as the stack of a scan."""
    uses, writers = body.uses(), {operation.outputs[0]: operation for operation in body.operations}
    return {
        at
        for at, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False))
        if (writer := writers.get(after))
        and writer.kind in _UPDATES
        and writer.reads[0] == before
        and uses[before] == body.outputs.count(after) == 1
    }


def _changes_nothing(graph: Graph, operation: Operation) -> bool:
    source, result = graph.types((operation.reads[0], operation.outputs[0]))
    is_copy = (operation.kind in RESHAPES or operation.kind == "CAST") and source.kind is result.kind
    return is_copy and source.rank == result.rank and all(map(agree, source.extents, result.extents))


def _growing_axis(graph: Graph, operation: Operation) -> int | None:
    if operation.kind == "APPEND_ROWS":
        return None if is_fixed(graph.tensors[operation.reads[0]].type.extents[2]) else 2
    if operation.kind != "CONCATENATION":
        return None
    axis = joined_axis(call := call_of(graph, operation))
    is_open = not is_fixed(call.shape()[axis])
    return axis if is_open and axis < len(call.shape()) - 1 and not needs_requantization(call, 0) else None
