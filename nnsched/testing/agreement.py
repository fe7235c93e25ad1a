"""Checks that a device computes what the reference does. Declining passes; failing does not."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nnsched.core.errors import Error
from nnsched.devices.interface import Device
from nnsched.graph.graph import Operation
from nnsched.ops.reference import run_operation
from nnsched.plan.support import ask
from nnsched.testing.graphs import Sample, random_graph
from nnsched.testing.trial import blaming, difference, opened, rounding, run_on, sequences

_UNITS_IN_SEQUENCE = 16
"""For 8 bits. Along a sequence, later operations magnify the rounding of earlier ones."""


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
    with opened(device, timeout):
        for seed in seeds:
            sample = random_graph(seed)
            with blaming(f"{device.name}, seed {seed}"):
                for operation, reason in _check_sample(device, sample, timeout).items():
                    (checked if reason is None else declined)[operation.kind] += 1
    return Agreement(dict(checked), dict(declined))


def _check_sample(device: Device, sample: Sample, timeout: float) -> Mapping[Operation, str | None]:
    graph = sample.model.graph
    values = dict(zip(graph.inputs, sample.inputs, strict=True))
    for operation in graph.operations:
        values.update(zip(operation.outputs, run_operation(graph, operation, values), strict=True))
    answers = ask(device, graph)

    def check(operations: Sequence[Operation], subject: object, units: int) -> None:
        with blaming(subject):
            for index, result in run_on(device, graph, operations, values, timeout).items():
                allowed = rounding(graph, index, values[index]) * (1 if result.dtype.kind == "f" else units)
                if complaint := difference(result, values[index], allowed):
                    raise Error(complaint)

    for run in (run for taken, run in sequences(graph, answers) if taken):
        for operation in run:
            check([operation], operation.origin, 1)
        if len(run) > 1:
            check(run, f"{run[0].origin} to {run[-1].origin}, as one step", _UNITS_IN_SEQUENCE)
    return answers
