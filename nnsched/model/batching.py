"""Lets a model take other batch sizes where its converter froze one into a RESHAPE."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor, Graph, Operation
from nnsched.graph.types import Extents, Shape, is_known
from nnsched.ops.calls import call_of
from nnsched.ops.inference import with_shapes
from nnsched.ops.registry import signature_of


def with_free_batch(graph: Graph, open_axes: Sequence[frozenset[int]]) -> Graph:
    """The graph with -1 as the leading extent of each RESHAPE of its data, or else the graph as it is.

    For the stored shapes the two are the same. The change is kept only if a trial with twice the
    batch shows that the samples stay apart, since an error is better than a wrong result.
    `open_axes` gives the axes of each input that the file itself leaves open.
    """
    shapes = [type_.shape for type_ in graph.types(graph.inputs)]
    known = [shape for shape in shapes if is_known(shape)]
    batch = next((shape[0] for shape in known if shape), 0)
    if not batch or len(known) < len(shapes):
        return graph
    batched = {index for index, shape in zip(graph.inputs, known, strict=True) if shape[:1] == (batch,)}
    doubled = [_doubled(shape, 0) if shape[:1] == (batch,) else shape for shape in known]
    only_batch_varies = all(axes <= {0} for axes in open_axes)
    operations = []
    for operation in graph.operations:
        if not batched.isdisjoint(operation.inputs) and not signature_of(operation.kind).reads_only_shapes:
            batched.update(operation.outputs)
            operation = _freed(graph, operation, only_batch_varies)
        operations.append(operation)
    if all(new is old for new, old in zip(operations, graph.operations, strict=True)):
        return graph
    freed = replace(graph, operations=tuple(operations))
    try:
        trial = with_shapes(freed, doubled)
    except BadDataError:
        return graph
    using = (operation for operation in operations if operation.outputs[0] in batched)
    return freed if all(_keeps_apart(freed, trial, each, batched) for each in using) else graph


def _doubled(shape: Extents, axis: int) -> Extents:
    return (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])


def _freed(graph: Graph, operation: Operation, only_batch_varies: bool) -> Operation:
    if operation.kind != "RESHAPE" or isinstance(target := operation.attrs["shape"], FromTensor):
        return operation
    shape = graph.tensors[operation.outputs[0]].type.shape
    if not is_known(shape) or not shape or 0 in shape or target[0] == -1:
        return operation
    if -1 in target and not only_batch_varies:
        return operation
    return replace(operation, attrs={"shape": (-1, *shape[1:])})


def _keeps_apart(graph: Graph, trial: Graph, operation: Operation, batched: set[int]) -> bool:
    """Whether each operand still holds the samples one after another, along an axis that is left alone."""
    axes = {}
    for index in batched.intersection((*operation.inputs, *operation.outputs)):
        axis = _doubled_axis(graph.tensors[index].type.shape, trial.tensors[index].type.shape)
        if axis is None or (axis and operation.kind in ("RESHAPE", "FULLY_CONNECTED")):
            return False
        axes[index] = axis
    if operation.subgraphs:
        return False
    source, mixes_rows = operation.inputs[0], signature_of(operation.kind).mixes_rows
    return source not in axes or not mixes_rows(call_of(graph, operation), axes[source])


def _doubled_axis(before: Shape, after: Shape) -> int | None:
    if not is_known(before):
        return None
    return next((axis for axis in range(len(before)) if _doubled(before, axis) == after), None)
