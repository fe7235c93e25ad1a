"""Turns checked arguments into a run that is admitted, watched and on its way to the devices."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeGuard

import numpy as np

from nnsched.core.fence import Fence
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, is_known
from nnsched.memory.preference import MemoryPreference
from nnsched.plan.layout import Layout
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.arguments import Argument, Inputs, check_out
from nnsched.runtime.buffers import Borrowed, Following, copy_of, padding_of
from nnsched.runtime.execution import PendingOutput
from nnsched.runtime.executor import Frame, Shapes, shapes_of
from nnsched.runtime.options import Terms
from nnsched.runtime.run import Notice, Run
from nnsched.runtime.tensors import Named, TensorInfo
from nnsched.runtime.threads import Alarms
from nnsched.runtime.trace import RunRecord, stamp


@dataclass(frozen=True, slots=True)
class Services:
    """What all nets of a runtime share."""

    queue_limit: int
    alarms: Alarms = field(default_factory=Alarms)
    notices: "weakref.WeakSet[Notice]" = field(default_factory=weakref.WeakSet)


@dataclass(frozen=True, slots=True)
class Submitter:
    name: str
    plan: Plan
    checks: Inputs
    outputs: Named[TensorInfo]
    admission: Admission
    services: Services
    layout: Callable[[Shapes], Layout]
    walk: Callable[[Frame], None]

    def are_ready(self, arguments: Sequence[Argument]) -> bool:
        """Whether a device could take them as they are. Raises if their shapes do not go together."""
        if not all(_is_contiguous(each) for each in arguments):
            return False
        self.layout(_shapes(arguments))
        return True

    def submit_plainly(self, arrays: Sequence[Array], terms: Terms, called: float) -> tuple[Run, list[Slot]]:
        """What `submit` comes to for plain terms and ready arrays, in a fraction of its time."""
        layout = self.layout(tuple([array.shape for array in arrays]))
        inputs = [Borrowed(each, padding_of(each) or 0) for each in arrays]
        outputs = [Slot() for _ in layout.outputs]
        run, waits, done = self._admit(terms, called, may_wait=True)
        frame = Frame(run, self.plan.main, layout, inputs, outputs, (), done)
        run.then(waits, partial(self.walk, frame), done)
        return run, outputs

    def submit(
        self, arguments: Sequence[Argument], terms: Terms, called: float, *, borrowing: bool
    ) -> tuple[Run, list[Slot], Layout | None]:
        graph, main = self.plan.main.graph, self.plan.main
        pending = [each for each in arguments if isinstance(each, PendingOutput)]
        sized = all(is_known(each.type.shape) for each in pending)
        layout = self.layout(_shapes(arguments)) if sized else None
        outputs = [Slot() for _ in graph.outputs]
        if terms.out is not None:
            shapes = [layout.types[index].shape if layout else None for index in graph.outputs]
            for at, array in check_out(terms.out, self.outputs, shapes, arguments).items():
                outputs[at] = Borrowed(array, padding_of(array) or 0)
        inputs = [
            _slot(each, main.boundaries[index].preference, borrowing)
            for index, each in zip(graph.inputs, arguments, strict=True)
        ]
        run, waits, done = self._admit(terms, called, may_wait=borrowing)
        fences = [*terms.after, *(each.fence for each in pending)]
        gate = [run.depend_on(fences)] if fences else []
        strided = borrowing and any(
            isinstance(each, np.ndarray) and not _is_contiguous(each) for each in arguments
        )
        if layout is None or strided:  # Then there is work to do on the inputs once they are ready.
            run.then([*waits, *gate], partial(self._walk_late, run, inputs, outputs, done), done)
        else:
            run.then(waits, partial(self.walk, Frame(run, main, layout, inputs, outputs, gate, done)), done)
        return run, outputs, layout

    def _admit(self, terms: Terms, called: float, *, may_wait: bool) -> tuple[Run, Sequence[Fence], Fence]:
        """A new run, what it must wait for before it may begin, and the fence through which it ends."""
        run = Run(self.name, terms.priority, terms.deadline, terms.loop_timeout, self.services.notices)
        run.called = called
        turn = self.admission.enter(run, may_wait=may_wait)
        if terms.trace is not None:
            run.fence.record = record = RunRecord(self.name, terms.priority, called)
            terms.trace.runs.append(record)
            stamp(record, "admitted", [turn] if turn else [])
        if terms.deadline is not None:
            self.services.alarms.set(terms.deadline, run.expire, unless=run.fence)
        done = Fence()
        done.add_callback(run.finish)
        run.fence.follows = (done,)
        return run, () if turn is None else (turn,), done

    def _walk_late(self, run: Run, inputs: list[Slot], outputs: Sequence[Slot], done: Fence) -> None:
        main, shapes = self.plan.main, shapes_of(inputs)
        for at, info in enumerate(self.checks.infos):
            self.checks.check_shape(at, shapes[at])
            if (array := inputs[at].array) is not None and not _is_contiguous(array):
                inputs[at] = copy_of(array, info.preference)
        layout = self.layout(shapes)
        given = [slot.array for slot in outputs[: len(self.outputs)]]
        check_out(given, self.outputs, [layout.types[index].shape for index in main.graph.outputs], ())
        self.walk(Frame(run, main, layout, inputs, outputs, (), done))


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
