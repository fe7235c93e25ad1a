"""Takes a call from its arguments to a run on the executor. A net and its bursts share one launcher."""

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from nnsched.core.errors import DeadlineError, Error, as_error
from nnsched.core.fence import Fence
from nnsched.devices.interface import PreparedStep, Slot
from nnsched.graph.types import Array, is_known
from nnsched.memory.preference import MemoryPreference
from nnsched.model.model import Model
from nnsched.plan.layout import Layout
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.arguments import Argument, Inputs, accepted_shapes, check_out, names_of
from nnsched.runtime.buffers import Borrowed, Following, copy_of, padding_of
from nnsched.runtime.dispatch import Spares
from nnsched.runtime.execution import Execution, PendingOutput, arrays_of
from nnsched.runtime.executor import Executor, Frame, Shapes, shapes_of
from nnsched.runtime.options import RunOptions, Terms, terms_of
from nnsched.runtime.run import Notice, Run
from nnsched.runtime.tensors import Named, Result, TensorInfo
from nnsched.runtime.threads import Alarms
from nnsched.runtime.trace import RunRecord, stamp
from nnsched.runtime.waiting import attend, attend_sync, checkpoint


@dataclass(frozen=True, slots=True)
class Services:
    """What all nets of a runtime share."""

    queue_limit: int
    alarms: Alarms = field(default_factory=Alarms)
    notices: "weakref.WeakSet[Notice]" = field(default_factory=weakref.WeakSet)


@dataclass(frozen=True, slots=True)
class Carried:
    """What a run inherits."""

    state: Sequence[Array]
    defaults: Mapping[int, Array | None]
    """By position, for the inputs that may be left out; None while one has no value yet."""


Outcome = tuple[Result, Sequence[Array]]
"""With the next state."""


class Launcher:
    def __init__(
        self, model: Model, plan: Plan, prepared: Sequence[PreparedStep], spares: Spares, services: Services
    ) -> None:
        self.name, self.plan, self._services = model.name, plan, services
        self._graph = graph = plan.main.graph
        input_names, output_names = names_of(model)
        self.inputs = _described(plan, graph.inputs, input_names)
        self.outputs = _described(plan, graph.outputs, output_names)
        self.initial = Carried([np.require(value, requirements=["C", "A"]) for value in model.state], {})
        self.checks = Inputs(self.inputs, accepted_shapes(model))
        self._executor = Executor(plan, prepared, spares)
        self._only = prepared[0] if plan.main.only_step else None
        self.admission = Admission(services.queue_limit)
        self.freed = Fence()
        self.admission.drained.add_callback(self._free)

    def _free(self, _: Fence) -> None:
        self._only = None
        self._executor.close()
        self.freed.signal()

    async def run(self, values: Sequence[object], carried: Carried, options: RunOptions) -> Outcome:
        begun = self._begin(values, carried, options)
        if isinstance(begun, list):
            await checkpoint()
            return self._outcome(begun, None)
        run, outputs = begun
        await attend(run.fence, run.abort)
        return self._outcome(arrays_of(outputs), run)

    def run_sync(self, values: Sequence[object], carried: Carried, options: RunOptions) -> Outcome:
        begun = self._begin(values, carried, options)
        if isinstance(begun, list):
            return self._outcome(begun, None)
        run, outputs = begun
        attend_sync(run.fence, run.abort)
        return self._outcome(arrays_of(outputs), run)

    def start(self, values: Sequence[object], options: RunOptions) -> Execution:
        try:
            terms, arguments = terms_of(options), self.checks.check(self.checks.arrange(values, {}))
            run, outputs, layout = self._launch([*arguments, *self.initial.state], terms, borrowing=False)
        except Exception as failure:
            raise self._named(failure) from failure.__cause__
        pending = [
            PendingOutput(run.fence, layout.types[index] if layout else info.type.with_shape(None), slot)
            for info, index, slot in zip(self.outputs, self._graph.outputs, outputs, strict=False)
        ]
        return Execution(run, self.outputs.like(pending), self.plan.fallbacks)

    def _named(self, failure: Exception) -> Error:
        return as_error(failure).within(self.name)

    def _outcome(self, arrays: list[Array], run: Run | None) -> Outcome:
        names, fallbacks = self.outputs.names, self.plan.fallbacks
        if run and run.fallbacks:
            fallbacks += tuple(run.fallbacks)
        return Result(arrays[: len(names)], names, fallbacks), arrays[len(names) :]

    def _begin(
        self, values: Sequence[Any], carried: Carried, options: RunOptions
    ) -> list[Array] | tuple[Run, list[Slot]]:
        """The outputs, if the device computed them on the spot, or else a run and its slots for them."""
        try:
            terms = terms_of(options)
            usual = self.checks.are_usual(values)
            if not usual:
                values = self.checks.check(self.checks.arrange(values, carried.defaults))
            arguments = [*values, *carried.state]
            if not terms.plain or not (usual or self._are_ready(arguments)):
                return self._launch(arguments, terms, borrowing=True)[:2]
            only = None if self.admission.closed else self._only
            results = only.run_inline(arguments) if only else None
            return self._launch_plainly(arguments, terms) if results is None else results
        except Exception as failure:
            raise self._named(failure) from failure.__cause__

    def _are_ready(self, arguments: Sequence[Argument]) -> bool:
        """Whether a device could take them as they are. Raises if their shapes do not go together."""
        if not all(_is_contiguous(each) for each in arguments):
            return False
        self._executor.layout(_shapes(arguments))
        return True

    def _admit(self, terms: Terms, *, may_wait: bool) -> tuple[Run, Sequence[Fence], Fence]:
        """A new run, what it must wait for before it may begin, and the fence through which it ends."""
        run = Run(self.name, terms.priority, terms.deadline, terms.loop_timeout, self._services.notices)
        turn = self.admission.enter(run, may_wait=may_wait)
        if terms.trace is not None:
            run.fence.record = record = RunRecord(self.name, terms.priority, time.monotonic())
            terms.trace.runs.append(record)
            stamp(record, "admitted", [turn] if turn else [])
        if terms.deadline is not None:
            self._watch(run, terms.deadline)
        done = Fence()
        done.add_callback(run.finish)
        run.fence.follows = (done,)
        return run, () if turn is None else (turn,), done

    def _launch_plainly(self, arrays: Sequence[Array], terms: Terms) -> tuple[Run, list[Slot]]:
        """What `_launch` comes to for plain terms and contiguous arrays, in a fraction of its time."""
        layout = self._executor.layout(tuple([array.shape for array in arrays]))
        inputs = [Borrowed(array, padding_of(array) or 0) for array in arrays]
        outputs = [Slot() for _ in layout.outputs]
        run, waits, done = self._admit(terms, may_wait=True)
        frame = Frame(run, self.plan.main, layout, inputs, outputs, (), done)
        run.then(waits, partial(self._executor.walk, frame), done)
        return run, outputs

    def _launch(
        self, arguments: Sequence[Argument], terms: Terms, *, borrowing: bool
    ) -> tuple[Run, list[Slot], Layout | None]:
        graph, main = self._graph, self.plan.main
        pending = [each for each in arguments if isinstance(each, PendingOutput)]
        sized = all(is_known(each.type.shape) for each in pending)
        layout = self._executor.layout(_shapes(arguments)) if sized else None
        outputs = [Slot() for _ in graph.outputs]
        if terms.out is not None:
            shapes = [layout.types[index].shape if layout else None for index in graph.outputs]
            for at, array in check_out(terms.out, self.outputs, shapes, arguments).items():
                outputs[at] = Borrowed(array, padding_of(array) or 0)
        inputs = [
            _slot(each, main.boundaries[index].preference, borrowing)
            for index, each in zip(graph.inputs, arguments, strict=True)
        ]
        run, waits, done = self._admit(terms, may_wait=borrowing)
        fences = [*terms.after, *(each.fence for each in pending)]
        gate = [run.depend_on(fences)] if fences else []
        strided = borrowing and any(
            isinstance(each, np.ndarray) and not _is_contiguous(each) for each in arguments
        )
        if layout is None or strided:  # Then there is work to do on the inputs once they are ready.
            run.then([*waits, *gate], partial(self._walk_late, run, inputs, outputs, done), done)
        else:
            frame = Frame(run, main, layout, inputs, outputs, gate, done)
            run.then(waits, partial(self._executor.walk, frame), done)
        return run, outputs, layout

    def _walk_late(self, run: Run, inputs: list[Slot], outputs: Sequence[Slot], done: Fence) -> None:
        main, shapes = self.plan.main, shapes_of(inputs)
        for at in range(len(self.inputs)):
            self.checks.check_shape(at, shapes[at])
            if (array := inputs[at].array) is not None and not _is_contiguous(array):
                inputs[at] = copy_of(array, self.inputs[at].preference)
        layout = self._executor.layout(shapes)
        given = [slot.array for slot in outputs[: len(self.outputs)]]
        check_out(given, self.outputs, [layout.types[index].shape for index in main.graph.outputs], ())
        self._executor.walk(Frame(run, main, layout, inputs, outputs, (), done))

    def _watch(self, run: Run, deadline: float) -> None:
        def expire() -> None:
            run.abort(DeadlineError(f"{self.name}: the run missed its deadline"))

        if deadline <= time.monotonic():
            expire()
        else:
            self._services.alarms.set(deadline, expire, unless=run.fence)


def _described(plan: Plan, indices: Sequence[int], names: tuple[str, ...]) -> Named[TensorInfo]:
    tensors, boundaries = plan.main.graph.tensors, plan.main.boundaries
    pairs = zip(names, indices, strict=False)
    return Named([TensorInfo(name, tensors[at].type, boundaries[at].preference) for name, at in pairs], names)


def _is_contiguous(argument: Argument) -> TypeGuard[Array]:
    return isinstance(argument, np.ndarray) and argument.flags.c_contiguous and argument.flags.aligned


def _shapes(arguments: Sequence[Argument]) -> Shapes:
    return tuple(
        None if each is None else each.type.shape if isinstance(each, PendingOutput) else each.shape
        for each in arguments
    )


def _slot(argument: Argument, preference: MemoryPreference, borrowing: bool) -> Slot:
    if argument is None:
        return Slot()
    if isinstance(argument, PendingOutput):
        return Following(argument.slot)
    padding = padding_of(argument)
    if borrowing or padding is not None:
        return Borrowed(argument, padding or 0)
    return copy_of(argument, preference)
