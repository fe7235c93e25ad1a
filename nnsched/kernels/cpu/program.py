"""A step for the CPU: specialised for the shapes and parameters that it meets, and kept that way."""

import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import Graph, Operation, Origin
from nnsched.graph.types import Array, Shape, is_known
from nnsched.kernels.cpu.commands import CommandBuffer
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.lowering import is_native, lower, native_kinds, prepared
from nnsched.kernels.lowering.sites import site_of
from nnsched.ops.calls import is_concrete
from nnsched.ops.inference import fold_constants
from nnsched.ops.reference import outputs_of, run_operation
from nnsched.ops.signature import Environment

_MAX_BYTES = 64 << 20
"""For all of a program's specialisations. The oldest make room."""
_BYTES_PER_TENSOR = 400
_SHAPE = operator.attrgetter("shape")

Inputs = Sequence[Array | None]
Sample = tuple[Shape, ...]


@dataclass(frozen=True)
class Hooks:
    """What one run asks of the device."""

    run_commands: Callable[[CommandBuffer, Sequence[Array]], None]
    checkpoint: Callable[[], None]
    loop_timeout: float


@dataclass(frozen=True)
class _Part:
    """Some of a graph's operations, and the tensors at their edges."""

    work: "CommandBuffer | Program"
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    graph: Graph
    stages: tuple[_Part | Operation, ...]
    """An operation by itself runs by its numpy definition."""
    commands: CommandBuffer | None = None
    """Set, with no stages, if one command buffer takes the graph's inputs to its outputs."""

    @cached_property
    def own_bytes(self) -> int:
        works = (self.commands, *(stage.work for stage in self.stages if isinstance(stage, _Part)))
        buffers = sum(work.own_bytes for work in works if isinstance(work, CommandBuffer))
        return buffers + _BYTES_PER_TENSOR * len(self.graph.tensors)


class Program:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self._context = fold_constants(graph), context
        parameters = {index for operation in self.graph.operations for index in operation.parameters}
        self._parameters = [at for at, index in enumerate(self.graph.inputs) if index in parameters]
        self.reads_parameters = bool(self._parameters)
        """Whether the values of some inputs decide which command buffer serves them."""
        self._schedules: dict[Hashable, Schedule] = {}
        self._bytes = 0
        self._subprograms: dict[Graph, Program] = {}

    def warm(self) -> list[Origin]:
        """Compiles for the stored and likely shapes. Gives the operations left to their definitions."""
        stored = tuple(type_.shape for type_ in self.graph.types(self.graph.inputs))
        schedules = {} if self._parameters else self._warm_schedules(stored)
        undecided, interpreted = list(self.graph.operations), []
        if stored in schedules:
            stages = schedules[stored].stages
            interpreted = [stage for stage in stages if isinstance(stage, Operation)]
            rest = [
                stage.work for stage in stages if isinstance(stage, _Part) and isinstance(stage.work, Program)
            ]
            undecided = [operation for program in rest for operation in program.graph.operations]
            for graph in (graph for operation in interpreted for graph in operation.subgraphs):
                self._subprogram(graph).warm()
        interpreted += [operation for operation in undecided if operation.kind not in native_kinds()]
        return list(dict.fromkeys(operation.origin for operation in interpreted))

    def _warm_schedules(self, stored: Sample) -> dict[Sample, Schedule]:
        """The largest goes first, since it decides how the weights are packed for all."""
        samples = {
            sample: [np.broadcast_to(False, shape) for shape in filter(is_known, sample)]
            for sample in (stored, *self.graph.likely_shapes)
            if all(map(is_known, sample))
        }
        schedules = {}
        for sample in sorted(samples, key=lambda sample: -sum(each.size for each in samples[sample])):
            with nullcontext() if sample == stored else suppress(BadDataError):  # The others are guesses.
                schedules[sample] = self.schedule(samples[sample])
        return schedules

    def ready_commands(self, inputs: Inputs) -> CommandBuffer | None:
        """The one command buffer that serves these inputs, if there is one already."""
        try:  # This is the key in the usual case, and much quicker to make.
            key = self._key(inputs) if self._parameters else tuple(map(_SHAPE, inputs))
        except AttributeError:
            key = self._key(inputs)
        schedule = self._schedules.get(key)
        return schedule.commands if schedule else None

    def run(self, inputs: Inputs, hooks: Hooks) -> list[Array]:
        """The results may be views of the inputs."""
        program, unfinished = self, []
        while True:  # A loop rather than recursion, since each dynamic shape leaves a further program.
            schedule = program.schedule(inputs)
            values = dict(zip(schedule.graph.inputs, inputs, strict=True))
            rest = program._run_stages(schedule, values, hooks)
            unfinished.append((schedule.graph, values, rest.outputs if rest else ()))
            if rest is None:
                break
            assert isinstance(rest.work, Program)
            program, inputs = rest.work, [values[index] for index in rest.inputs]
        results: list[Array] = []
        for graph, values, awaited in reversed(unfinished):
            results = outputs_of(graph, values | dict(zip(awaited, results, strict=True)))
        return results

    def _run_stages(self, schedule: Schedule, values: dict[int, Array | None], hooks: Hooks) -> _Part | None:
        """Runs all but the part whose shapes were unknown, and gives that."""
        graph = schedule.graph
        environment = Environment(
            lambda sub, given: self._subprogram(sub).run(given, hooks), hooks.loop_timeout
        )
        hooks.checkpoint()
        for stage in (
            [_Part(schedule.commands, graph.inputs, graph.outputs)] if schedule.commands else schedule.stages
        ):
            if isinstance(stage, Operation):
                results = run_operation(graph, stage, values, environment)
            elif isinstance(stage.work, CommandBuffer):
                results = [np.empty(type_.extents, type_.dtype) for type_ in stage.work.outputs]
                hooks.run_commands(
                    stage.work, [*(np.asarray(values[index], order="C") for index in stage.inputs), *results]
                )
            else:
                return stage
            values.update(zip(stage.outputs, results, strict=True))
            hooks.checkpoint()
        return None

    def _subprogram(self, graph: Graph) -> "Program":
        with self._context.lock:
            if graph not in self._subprograms:
                self._subprograms[graph] = Program(graph, self._context)
            return self._subprograms[graph]

    def _key(self, inputs: Inputs) -> Hashable:
        key: list[object] = [None if array is None else array.shape for array in inputs]
        if self._parameters:
            key += [array.tobytes() for at in self._parameters if (array := inputs[at]) is not None]
        return tuple(key)

    def schedule(self, inputs: Inputs) -> Schedule:
        key = self._key(inputs)
        with self._context.lock:
            if key not in self._schedules:
                shapes: list[Shape] = [None if array is None else array.shape for array in inputs]
                values = {
                    index: None if array is None else array.copy()
                    for at, (index, array) in enumerate(zip(self.graph.inputs, inputs, strict=True))
                    if array is None or at in self._parameters
                }
                schedule = _scheduled(prepared(self.graph, shapes, values).pruned(), self._context)
                self._keep(key, schedule)
            return self._schedules[key]

    def _keep(self, key: Hashable, schedule: Schedule) -> None:
        while self._schedules and self._bytes + schedule.own_bytes > _MAX_BYTES:
            self._bytes -= self._schedules.pop(next(iter(self._schedules))).own_bytes
        self._schedules[key] = schedule
        self._bytes += schedule.own_bytes


def _scheduled(graph: Graph, context: Context) -> Schedule:
    sites = [site_of(graph, operation) for operation in graph.operations]
    known = list(itertools.takewhile(lambda site: is_concrete(site.call), sites))
    native = list(map(is_native, known))
    if (
        len(known) == len(sites)
        and all(native)
        and all(type_.is_static for type_ in graph.types(graph.inputs))
    ):
        return Schedule(graph, (), lower(graph, context))
    last_read = {index: at for at, operation in enumerate(graph.operations) for index in operation.reads}
    last_read |= dict.fromkeys(graph.outputs, len(sites))

    def part(start: int, stop: int, make: Callable[[Graph], CommandBuffer | Program]) -> _Part:
        operations = graph.operations[start:stop]
        written = dict.fromkeys(index for operation in operations for index in operation.outputs)
        read = dict.fromkeys(index for operation in operations for index in operation.reads)
        inputs = tuple(index for index in read if index not in written and graph.tensors[index].value is None)
        outputs = tuple(index for index in written if last_read.get(index, 0) >= stop)
        return _Part(make(graph.extract(operations, inputs, outputs)), inputs, outputs)

    stages: list[_Part | Operation] = []
    for has_kernels, group in itertools.groupby(range(len(known)), native.__getitem__):
        first, *_ = members = list(group)
        if has_kernels:
            stages.append(part(first, members[-1] + 1, lambda piece: lower(piece, context)))
        else:
            stages += graph.operations[first : members[-1] + 1]
    if len(known) < len(sites):
        stages.append(part(len(known), len(sites), lambda piece: Program(piece, context)))
    return Schedule(graph, tuple(stages))
