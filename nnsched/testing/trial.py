"""Runs some of a graph's operations as one step on a device, and holds the results against others."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby

import numpy as np

from nnsched.core.errors import CancelledError, Error, as_error, concerning
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import Device, PreparedStep, Request, Slot
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, Kind
from nnsched.memory.pools import MutablePoolBuilder
from nnsched.memory.preference import MemoryPreference, device_preference
from nnsched.plan.support import Answers
from nnsched.runtime.compile.preparation import prepare

Values = dict[int, Array]
"""By tensor."""

_FLOAT32_ROUNDING, _FLOAT16_ROUNDING = 2e-4, 5e-3
"""Of a tensor's largest magnitude, or of 1. The second is five units in float16's last place."""
_GUARD_BYTE, _GUARD_LENGTH = 0x7F, 256
"""As a float the byte is vast, so an output that reads it, or is never written, stands out."""


@contextmanager
def opened(device: Device, timeout: float) -> Iterator[None]:
    """A device that hangs in a run may hang in `close` too, which must not hold back the report."""
    device.open()
    try:
        yield
    except BaseException:
        (closer := threading.Thread(target=device.close, name="nnsched close", daemon=True)).start()
        closer.join(min(timeout, threading.TIMEOUT_MAX))
        raise
    device.close()


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    with concerning(subject):
        try:
            yield
        except Error:
            raise
        except Exception as failure:
            raise as_error(failure) from failure


def sequences(graph: Graph, answers: Answers) -> list[tuple[bool, list[Operation]]]:
    """The operations in runs, and for each whether the device takes it."""
    return [(taken, [*run]) for taken, run in groupby(graph.operations, lambda each: answers[each] is None)]


def boundary(graph: Graph, operations: Sequence[Operation]) -> tuple[list[int], list[int]]:
    """The tensors that these operations get from elsewhere, and those of theirs that are wanted elsewhere."""
    written = dict.fromkeys(index for operation in operations for index in operation.outputs)
    read = dict.fromkeys(index for operation in operations for index in operation.reads)
    inputs = [index for index in read if index not in written and graph.tensors[index].value is None]
    if len(operations) == 1:
        return inputs, list(written)
    wanted = {index for other in set(graph.operations) - set(operations) for index in other.reads}
    wanted.update(graph.outputs)
    return inputs, [index for index in written if index in wanted or index not in read]


def run_on(
    device: Device, graph: Graph, operations: Sequence[Operation], values: Mapping[int, Array], timeout: float
) -> Values:
    """`values` holds their inputs, and for each output an array of the right shape."""
    inputs, outputs = boundary(graph, operations)
    part = graph.extract(operations, inputs, outputs)
    with closing(prepare(device, part, ExecutionPreference.FAST_SINGLE_ANSWER)) as step:
        preference = device_preference(device.feature_level, step.preference)
        given, like = [values[index] for index in inputs], [values[index] for index in outputs]
        return dict(zip(outputs, _run_guarded(step, given, like, preference, timeout), strict=True))


def _run_guarded(
    step: PreparedStep,
    inputs: Sequence[Array],
    like: Sequence[Array],
    preference: MemoryPreference,
    timeout: float,
) -> list[Array]:
    """Runs the step on buffers that meet its preference and lie between guard bytes."""
    every, layout = [*inputs, *like], MutablePoolBuilder()
    layout.append(_GUARD_LENGTH)
    locations = []
    for array in every:
        locations.append(layout.append(array.nbytes or 1, preference))
        layout.append(_GUARD_LENGTH)
    with layout.finish() as memory:
        pool = memory.view(0, memory.size)
    pool[:] = _GUARD_BYTE
    arrays = [np.ndarray(a.shape, a.dtype, pool, at.offset) for at, a in zip(locations, every, strict=True)]
    for array, value in zip(arrays, inputs, strict=False):
        array[...] = value
    before = pool.copy()
    slots = [Slot(array, at.extra) for array, at in zip(arrays, locations, strict=True)]
    request = Request(slots[: len(inputs)], slots[len(inputs) :])
    try:
        step.submit(request, ()).wait_sync(timeout)
    finally:
        request.stop.fail(CancelledError("the check has ended"))
    changed = pool != before
    for position, at in enumerate(locations):
        start = at.offset + (at.length if position < len(inputs) else 0)
        changed[start : at.offset + at.length + at.extra] = False
    if changed.any():
        raise Error("it wrote to an input, or outside its buffers")
    return [array.copy() for array in arrays[len(inputs) :]]


def rounding(graph: Graph, index: int, expected: Array) -> float:
    """By how much one operation's rounding may move an element of the tensor."""
    kind = graph.tensors[index].type.kind
    if not kind.is_float:
        return float(kind.is_quantized)
    largest = float(np.abs(expected).max(where=np.isfinite(expected), initial=1.0))
    return largest * (_FLOAT16_ROUNDING if kind is Kind.FLOAT16 or graph.relaxed else _FLOAT32_ROUNDING)


def distance(result: Array, expected: Array) -> Array:
    """For each element. NaN is at no distance from NaN, and infinitely far from all else."""
    same = (result == expected) | ((result != result) & (expected != expected))
    with np.errstate(all="ignore"):
        gap = np.abs(result.astype(np.float64) - expected)
    return np.where(same, 0.0, np.where(np.isnan(gap), np.inf, gap))


def difference(result: Array, expected: Array, tolerance: float) -> str | None:
    gaps = distance(result, expected)
    if not (wrong := int((gaps > tolerance).sum())):
        return None
    worst = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    return (
        f"{wrong} of {gaps.size} elements differ from the reference by more than {tolerance:.2g}, and by up "
        f"to {gaps[worst]:.3g}: at {list(worst)} it gives {result[worst]:g}, not {expected[worst]:g}"
    )
