"""Checks that hold for any graph, whatever its operations mean."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.limits import MAX_NESTING, MAX_OPERATIONS, MAX_RANK, MAX_TENSOR_BYTES, MAX_TENSORS
from nnsched.graph.sizes import larger
from nnsched.graph.types import Kind, TensorType

_SYMMETRIC = (Kind.QSYMM8, Kind.QSYMM16, Kind.QCHANNEL8)


def check_size(type_: TensorType) -> None:
    if type_.shape is None:
        return
    if len(type_.shape) > MAX_RANK:
        raise BadDataError(f"rank {len(type_.shape)} is above the limit of {MAX_RANK}")
    if any(extent is not None and extent < 0 for extent in type_.shape):
        raise BadDataError(f"{type_} has a negative extent")
    # A zero beside a vast extent is refused too: the next operation may well drop that axis.
    if (
        math.prod(larger(extent, 1) for extent in type_.shape if extent is not None) * type_.dtype.itemsize
        > MAX_TENSOR_BYTES
    ):
        raise BadDataError(f"{type_} is above the limit of {MAX_TENSOR_BYTES:,} bytes for one tensor")


def check_type(type_: TensorType) -> None:
    check_size(type_)
    kind, channels = type_.kind, type_.channels
    if kind is Kind.QCHANNEL8 or channels is not None:
        if channels is None or kind is not Kind.QCHANNEL8:
            raise BadDataError("per-channel scales belong to qchannel8 tensors, which must have them")
        shape = type_.shape or ()
        require(0 <= channels.axis < len(shape), f"{type_} has no axis {channels.axis} for its scales")
        count = len(channels.scales)
        require(shape[channels.axis] == count, f"{type_} has {count} scales along axis {channels.axis}")
        require(all(0 < scale < math.inf for scale in channels.scales), "scales must be positive and finite")
    elif kind.is_quantized:
        require(0 < type_.scale < math.inf, f"the scale must be positive and finite, not {type_.scale}")
    else:
        require(0 <= type_.scale < math.inf, f"the scale must be finite and not negative, not {type_.scale}")
    if kind.is_quantized:
        low, high = (0, 0) if kind in _SYMMETRIC else (np.iinfo(kind.dtype).min, np.iinfo(kind.dtype).max)
        require(low <= type_.zero_point <= high, f"zero point {type_.zero_point} is out of range for {kind}")


def in_run_order(operations: Sequence[Operation]) -> tuple[Operation, ...]:
    """Writers before their readers, and otherwise in the order given."""
    writers = {index: at for at, operation in enumerate(operations) for index in operation.outputs}
    awaited = [{writers[index] for index in operation.reads if index in writers} for operation in operations]
    readers = defaultdict(list)
    for at, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(at)
    ready, ordered = [at for at, sources in enumerate(awaited) if not sources], []
    while ready:
        at = heapq.heappop(ready)
        ordered.append(operations[at])
        for reader in readers[at]:
            awaited[reader].remove(at)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    for operation, sources in zip(operations, awaited, strict=True):
        if sources:
            raise BadDataError(f"{operation.origin} depends on a cycle of operations")
    return tuple(ordered)


def check_extent(graph: Graph) -> None:
    """Refuses a graph that is too deep or too large once its subgraphs are counted."""
    count, tensors, pending = 0, 0, [(graph, 0)]
    while pending:
        current, depth = pending.pop()
        count, tensors = count + len(current.operations), tensors + len(current.tensors)
        require(depth <= MAX_NESTING, f"IF and WHILE are nested beyond the limit of {MAX_NESTING}")
        require(count <= MAX_OPERATIONS, f"the model is above the limit of {MAX_OPERATIONS:,} operations")
        require(tensors <= MAX_TENSORS, f"the model is above the limit of {MAX_TENSORS:,} tensors")
        pending += [(sub, depth + 1) for operation in current.operations for sub in operation.subgraphs]


def check_structure(graph: Graph) -> None:
    """Types are well formed, indices are in range, and each tensor is written once, before it is read."""
    for index, tensor in enumerate(graph.tensors):
        with concerning(graph.describe(index)):
            check_type(tensor.type)
            value = tensor.value
            if value is not None and (value.dtype, value.shape) != (tensor.type.dtype, tensor.type.shape):
                raise BadDataError(f"its value is {value.dtype}{list(value.shape)}, not {tensor.type}")
    written = [tensor.value is not None for tensor in graph.tensors]

    def check(indices: Sequence[int], *, writing: bool) -> None:
        for index in indices:
            if not 0 <= index < len(written):
                raise BadDataError(f"there is no tensor {index}; the graph has {len(written)}")
            if written[index] == writing:
                fault = "already has a value" if writing else "is read, but nothing gives it a value"
                raise BadDataError(f"{graph.describe(index)} {fault}")
            written[index] = True

    with concerning("the inputs"):
        check(graph.inputs, writing=True)
    for operation in graph.operations:
        with concerning(operation.origin):
            check(operation.reads, writing=False)
            check(operation.outputs, writing=True)
    with concerning("the outputs"):
        check(graph.outputs, writing=False)
