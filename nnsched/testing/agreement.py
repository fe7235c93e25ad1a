"""Checks that a device computes what the reference does. Declining passes; failing does not."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nnsched.core.errors import CancelledError, Error, as_error, concerning
from nnsched.devices.interface import Capability, Device, PreparedStep, PrepareOptions, Request, Slot
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array
from nnsched.memory.packing import strategy_for
from nnsched.memory.pools import MutablePoolBuilder, array_at
from nnsched.memory.preference import MemoryPreference, device_preference
from nnsched.ops.reference import run_operation
from nnsched.plan.support import ask
from nnsched.testing.graphs import Sample, random_graph

_FLOAT_TOLERANCE = 2e-4
"""Of the output's largest magnitude, or of 1."""
_UNITS_ALONE, _UNITS_IN_SEQUENCE = 1, 16
"""For 8 bits. Along a sequence, later operations magnify the rounding of earlier ones."""
_GUARD_BYTE, _GUARD_LENGTH = 0x7F, 256
"""As a float the byte is vast, so an output that reads it, or is never written, stands out."""


@dataclass(frozen=True, slots=True)
class Agreement:
    """How many operations of each kind the device got right, and how many it declined."""

    checked: Mapping[str, int]
    declined: Mapping[str, int]


def check_device(device: Device, seeds: Iterable[int] = range(100), *, timeout: float = 60.0) -> Agreement:
    """Raises an `Error` that names the seed and the operation if the device gets a random graph wrong.

    Each operation that it takes is run alone, and then each sequence of them as one step. A run must end
    within `timeout` seconds, and write to nothing but its outputs.
    """
    checked, declined = Counter[str](), Counter[str]()
    device.open()
    with closing(device):
        for seed in seeds:
            sample = random_graph(seed)
            with _blaming(f"{device.name}, seed {seed}"):
                for operation, reason in _check_sample(device, sample, timeout).items():
                    (checked if reason is None else declined)[operation.kind] += 1
    return Agreement(dict(checked), dict(declined))


@contextmanager
def _blaming(subject: object) -> Iterator[None]:
    with concerning(subject):
        try:
            yield
        except Error:
            raise
        except Exception as failure:
            raise as_error(failure) from failure


def _check_sample(device: Device, sample: Sample, timeout: float) -> Mapping[Operation, str | None]:
    graph = sample.model.graph
    values = dict(zip(graph.inputs, sample.inputs, strict=True))
    for operation in graph.operations:
        values.update(zip(operation.outputs, run_operation(graph, operation, values), strict=True))
    answers = ask(device, graph)

    def check(operations: Sequence[Operation], subject: object, units: int) -> None:
        inputs, outputs = _boundary(graph, operations)
        part = graph.extract(operations, inputs, outputs)
        with _blaming(subject), closing(device.prepare(part, _options(device))) as step:
            preference = device_preference(device.feature_level, step.preference)
            results = _run_guarded(step, part, [values[index] for index in inputs], preference, timeout)
            for index, result in zip(outputs, results, strict=True):
                _compare(result, values[index], units)

    runs = [
        list(run) for taken, run in groupby(graph.operations, lambda each: answers[each] is None) if taken
    ]
    for run in runs:
        for operation in run:
            check([operation], operation.origin, _UNITS_ALONE)
        if len(run) > 1:
            check(run, f"{run[0].origin} to {run[-1].origin}, as one step", _UNITS_IN_SEQUENCE)
    return answers


def _boundary(graph: Graph, operations: Sequence[Operation]) -> tuple[list[int], list[int]]:
    """The tensors that these operations get from elsewhere, and those of theirs that are wanted elsewhere."""
    written = [index for operation in operations for index in operation.outputs]
    read = dict.fromkeys(index for operation in operations for index in operation.reads)
    wanted = {index for other in graph.operations if other not in operations for index in other.reads}
    return (
        [index for index in read if index not in written and graph.tensors[index].value is None],
        [index for index in written if index in wanted or index in graph.outputs or index not in read],
    )


def _options(device: Device) -> PrepareOptions:
    managed = Capability.EXTERNALLY_MANAGED_MEMORY in device.capabilities
    multi_axis = Capability.MULTI_AXIS_PACKING in device.capabilities
    return PrepareOptions(packing=strategy_for(multi_axis) if managed else None)


def _run_guarded(
    step: PreparedStep, graph: Graph, inputs: Sequence[Array], preference: MemoryPreference, timeout: float
) -> list[Array]:
    """Runs the step on buffers that meet its preference and lie between guard bytes."""
    types, layout = graph.types((*graph.inputs, *graph.outputs)), MutablePoolBuilder()
    layout.append(_GUARD_LENGTH)
    locations = []
    for type_ in types:
        locations.append(layout.append(type_.nbytes, preference))
        layout.append(_GUARD_LENGTH)
    with layout.finish() as memory:
        pool = memory.view(0, memory.size)
        pool[:] = _GUARD_BYTE
        arrays = [array_at(memory, at, t.dtype, t.extents) for at, t in zip(locations, types, strict=True)]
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
        changed[
            at.offset + (at.length if position < len(inputs) else 0) : at.offset + at.length + at.extra
        ] = False
    if changed.any():
        raise Error("it wrote to an input, or outside its buffers")
    return arrays[len(inputs) :]


def _compare(result: Array, expected: Array, units: int) -> None:
    is_float = expected.dtype.kind == "f"
    tolerance = _FLOAT_TOLERANCE * max(float(np.abs(expected).max()), 1.0) if is_float else units
    wrong = ~(np.abs(result.astype(np.float64) - expected) <= tolerance)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise Error(
            f"{wrong.sum()} of {wrong.size} elements differ from the reference by more than {tolerance:.2g}; "
            f"at {list(first)} it gives {result[first]:g}, not {expected[first]:g}"
        )
