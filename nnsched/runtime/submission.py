"""Turns checked arguments into a run that is admitted, watched and on its way to the devices."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from nnsched.core.errors import Error
from nnsched.core.fence import Fence, all_of
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array, Shape, is_known
from nnsched.plan.layout import Layout
from nnsched.plan.plan import Plan
from nnsched.runtime.admission import Admission
from nnsched.runtime.arguments import Argument, Inputs
from nnsched.runtime.buffers import Borrowed, copy_of, padding_of
from nnsched.runtime.delivery import Delivery
from nnsched.runtime.destinations import Destination, check_shapes
from nnsched.runtime.domains import Stored
from nnsched.runtime.execution import PendingOutput
from nnsched.runtime.executor import Shapes, shapes_of
from nnsched.runtime.extras import Extras
from nnsched.runtime.frame import Frame
from nnsched.runtime.inputs import is_contiguous, is_strided, shapes_given, slot_for
from nnsched.runtime.options import Terms
from nnsched.runtime.residence import Residence
from nnsched.runtime.run import Notice, Run
from nnsched.runtime.tensors import Named, TensorInfo
from nnsched.runtime.threads import Alarms
from nnsched.runtime.trace import RunRecord, stamp

_NO_DELIVERY = Delivery({}, (), ())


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
    residence: Residence | None
    """Of the main graph, unless pending outputs are to stay off devices so that runs can be merged."""
    sources: Mapping[int, Sequence[int]]

    def are_ready(self, arguments: Sequence[Argument]) -> bool:
        """Whether a device could take them as they are. Raises if their shapes do not go together."""
        if not all(is_contiguous(each) for each in arguments):
            return False
        self.layout(shapes_given(arguments))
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
        self,
        arguments: Sequence[Argument],
        destinations: Mapping[int, Destination],
        terms: Terms,
        called: float,
        *,
        started: bool,
    ) -> tuple[Run, list[Slot], Layout | None]:
        """A run that is `started` cannot wait for room, and copies plain arrays unless they are bound."""
        graph, main = self.plan.main.graph, self.plan.main
        outputs = [Slot() for _ in graph.outputs]
        stored, fences, sized = {}, list(terms.after), True
        for at, each in enumerate(arguments):
            if isinstance(each, PendingOutput):
                fences.append(each.fence)
                sized = sized and is_known(each.type.shape)
            elif isinstance(each, Stored):
                stored[at] = each
        delivery = Delivery(destinations, outputs, self.outputs.names) if destinations else _NO_DELIVERY
        if stored and fences:
            sized = sized and all(each.is_fixed for each in stored.values())
        elif stored:
            _require_readable(stored, delivery)
        layout = self.layout(shapes_given(arguments)) if sized else None
        if layout and destinations:
            delivery.aim(self._output_shapes(layout))
        if layout and started and self.residence and self.residence.keepers:
            self.residence.keep_pending(outputs[: len(self.outputs)], destinations, layout)
        borrowing = not started or terms.binding is not None
        inputs = [
            slot_for(each, main.boundaries[index].preference, borrowing)
            for index, each in zip(graph.inputs, arguments, strict=True)
        ]
        run, waits, done = self._admit(terms, called, may_wait=not started)
        if delivery.memories or delivery.to_copy:
            run.extras = extras = run.extras or Extras()
            extras.results, extras.conclude = delivery.results, delivery.conclude
            if run.stop.done():  # It may have ended already.
                delivery.conclude(False)
        gate = [run.depend_on(fences)] if fences else []
        if terms.fenced_timeout < math.inf:
            all_of(gate).add_callback(partial(self._start_clock, run, terms.fenced_timeout))
        if stored and gate:
            gate = [_checked(run, gate, partial(_require_readable, stored, delivery))]
        if layout is None or any(map(is_strided, inputs)):
            late = partial(self._walk_late, run, inputs, outputs, stored, delivery, done)
            run.then([*waits, *gate], late, done)
        else:
            frame = Frame(run, main, layout, inputs, outputs, gate, done)
            run.then(waits, partial(self._walk_and_deliver, frame, delivery), done)
        return run, outputs, layout

    def check(self, arguments: Sequence[Argument], destinations: Mapping[int, Destination]) -> None:
        """Raises if the shapes do not go together, as far as they are known for good."""
        open_ended = any(isinstance(each, Stored) and not each.is_fixed for each in arguments)
        pending = [each for each in arguments if isinstance(each, PendingOutput)]
        if not open_ended and all(is_known(each.type.shape) for each in pending):
            check_shapes(destinations, self._output_shapes(self.layout(shapes_given(arguments))))

    def _output_shapes(self, layout: Layout) -> list[Shape]:
        return [layout.types[index].shape for index in self.plan.main.graph.outputs]

    def _start_clock(self, run: Run, timeout: float, _: Fence) -> None:
        self.services.alarms.set(monotonic() + timeout, run.expire, unless=run.fence)

    def _admit(self, terms: Terms, called: float, *, may_wait: bool) -> tuple[Run, Sequence[Fence], Fence]:
        """A new run, what it must wait for before it may begin, and the fence through which it ends."""
        run = Run(self.name, terms.priority, terms.deadline, terms.loop_timeout, self.services.notices)
        run.called = called
        turn = self.admission.enter(run, may_wait=may_wait)
        if terms.burst or terms.binding or terms.timing:
            run.extras = Extras(terms.burst, terms.binding, terms.timing)
        if terms.trace is not None or terms.timing:
            run.fence.record = record = RunRecord(self.name, terms.priority, called, sources=self.sources)
            if terms.trace is not None:
                terms.trace.runs.append(record)
            stamp(record, "admitted", [turn] if turn else [])
        if terms.deadline is not None:
            self.services.alarms.set(terms.deadline, run.expire, unless=run.fence)
        done = Fence()
        done.add_callback(run.finish)
        run.fence.follows = (done,)
        return run, () if turn is None else (turn,), done

    def _walk_late(
        self,
        run: Run,
        inputs: list[Slot],
        outputs: Sequence[Slot],
        stored: Mapping[int, Stored],
        delivery: Delivery,
        done: Fence,
    ) -> None:
        """For inputs that need work, or tell their shapes, only once they are ready."""
        for at, info in enumerate(self.checks.infos):
            if at in stored:
                inputs[at] = stored[at].slot()
            self.checks.check_shape(at, inputs[at].shape)
            if (array := inputs[at].array) is not None and is_strided(inputs[at]):
                inputs[at] = copy_of(array, info.preference)
        layout = self.layout(shapes_of(inputs))
        delivery.aim(self._output_shapes(layout))
        self._walk_and_deliver(Frame(run, self.plan.main, layout, inputs, outputs, (), done), delivery)

    def _walk_and_deliver(self, frame: Frame, delivery: Delivery) -> None:
        run, done = frame.run, frame.done
        for slot in (*frame.inputs, *frame.outputs):
            if slot.buffer is not None:
                run.resident = True
        if delivery.to_copy:
            frame = frame._replace(done=Fence())
            run.then([frame.done], partial(_act_and_signal, delivery.copy, done), done)
        self.walk(frame)


def _checked(run: Run, gate: Sequence[Fence], check: Callable[[], None]) -> Fence:
    """Succeeds after the gate, unless the check then raises."""
    (passed := Fence()).follows = gate
    run.then(gate, partial(_act_and_signal, check, passed), passed)
    return passed


def _act_and_signal(action: Callable[[], None], fence: Fence) -> None:
    action()
    fence.settle(None)


def _require_readable(stored: Mapping[int, Stored], delivery: Delivery) -> None:
    try:
        for each in stored.values():
            each.require_readable()
    except Error:
        delivery.conclude(False)
        raise
