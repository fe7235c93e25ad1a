"""Hands one step to its device, as far as that device's level and promises go, and to others if it fails."""

import time
from collections.abc import Sequence
from functools import partial

from nnsched.core.errors import Error
from nnsched.core.fence import Callback, Fence
from nnsched.core.levels import FeatureLevel
from nnsched.devices.interface import Request, Slot
from nnsched.runtime.buffers import Unpadded
from nnsched.runtime.dispatcher import Dispatcher
from nnsched.runtime.health import is_devices_fault
from nnsched.runtime.run import Run
from nnsched.runtime.staging import Staging
from nnsched.runtime.trace import StepRecord, stamp
from nnsched.runtime.vitals import Target
from nnsched.runtime.watch import HangError, Watch


class Dispatch:
    """One step of one run. `done` fails only for good, so later steps may wait on it through a fallback."""

    _probing = False
    """Whether it goes to the device in spite of a failure."""
    _submitted: float | None = None
    _record: StepRecord | None = None
    _staging: Staging | None = None
    _target: Target
    _request: Request
    _held: bool

    def __init__(
        self,
        dispatcher: Dispatcher,
        run: Run,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        waits: Sequence[Fence],
        done: Fence,
    ) -> None:
        self._dispatcher, self._run, self._waits, self._done = dispatcher, run, waits, done
        self._inputs, self._outputs = inputs, outputs

    def launch(self, *, has_turn: bool = False) -> None:
        """The caller holds the run."""
        dispatcher = self._dispatcher
        target, vitals = dispatcher.target, dispatcher.vitals
        in_doubt = vitals.state != "well" or dispatcher.backoff.error or target.deaths != vitals.deaths
        if self._waits and not target.takes_fences:
            waits, self._waits = self._waits, ()
            self._run.then(waits, self.launch, self._done)
        elif not target.takes_any_size and not _are_sized(self._inputs, self._outputs):
            self._fall_back(Error("a tensor whose size is zero or unknown needs feature level 29"))
        elif in_doubt and not self._probing:
            self._reconsider()
        elif target.takes_fences or has_turn:
            self._submit(target)
        else:
            ticket = Request((), (), self._run.stop, deadline=self._run.deadline)
            self._run.track(ticket)
            vitals.turnstile.enter(ticket).add_callback(partial(self._take_turn, ticket))

    def _take_turn(self, ticket: Request, turn: Fence) -> None:
        run = self._run
        run.untrack(ticket)
        if turn.error is not None:
            run.fail(run.stop.error or turn.error.within(run.name), self._done)
            return
        run.then((), partial(self.launch, has_turn=True), self._done)
        if self._submitted is None:  # It was stopped, or the device has failed meanwhile.
            self._dispatcher.vitals.turnstile.leave()

    def _submit(self, target: Target) -> None:
        run, inputs, outputs, wait_for = self._run, self._inputs, self._outputs, self._waits
        stop, staging = run.stop, None
        if not target.device.stops_promptly:
            if hang := target.vitals.stuck():
                self._fall_back(hang)
                return
            padding = self._dispatcher.step.preference.padding
            self._staging = staging = Staging(self._dispatcher.pools, padding, inputs, outputs)
            inputs, outputs = staging.inputs, staging.outputs
            wait_for, stop = staging.copy_in(run, wait_for), Fence()  # A hang stops it, but not the run.
        if not target.takes_padding:
            inputs, outputs = list(map(Unpadded, inputs)), list(map(Unpadded, outputs))
        if not target.enter():  # Another thread has just put a new one in its place.
            self.launch()
            return
        request = Request(inputs, outputs, stop, loop_timeout=run.loop_timeout)
        self._target, self._request, self._submitted = target, request, time.monotonic()
        if target.takes_fences:
            request.deadline = run.deadline
            run.track(request)
        if extras := run.extras:
            request.burst = extras.burst if target.device.feature_level >= FeatureLevel.HIDL_1_2 else None
            request.binding = extras.binding if target.device.feature_level >= FeatureLevel.AIDL_4 else None
        if traced := run.fence.record:
            request.timed = target.device.feature_level >= FeatureLevel.HIDL_1_2
            self._record = StepRecord(self._dispatcher.index, target.device.name, self._submitted)
            traced.steps.append(self._record)
            stamp(self._record, "ready", wait_for)
        self._held = staging is None and run.hold()
        returned = self._returned if staging is None else self._watch(wait_for)
        try:
            fence = target.prepared.submit(request, wait_for) if self._held or staging else run.stop
            self._done.follows = None if staging else (fence,)
            fence.add_callback(returned)
        except Exception as failure:
            (fence := Fence()).fail(failure)
            returned(fence)

    def _watch(self, wait_for: Sequence[Fence]) -> Callback:
        """Lets the run go on or end without the device. Returns what to call when that does return."""
        vitals, request, run = self._dispatcher.vitals, self._request, self._run

        def abandon(stop: Fence) -> None:
            request.stop.settle(stop.error)
            self._done.settle(stop.error)

        def conclude(watch: Fence) -> None:
            run.stop.remove_callback(abandon)
            if isinstance(watch.error, HangError):
                request.stop.settle(watch.error)
            self._returned(watch)

        def returned(fence: Fence) -> None:
            self._target.leave(request.started or (None if fence.error else self._submitted))
            vitals.unwatch(vitals.runs, watch, fence.error)

        self._dispatcher.health.watch(vitals, vitals.runs, watch := Watch(request, wait_for))
        run.stop.add_callback(abandon)
        watch.add_callback(conclude)
        return returned

    def _returned(self, fence: Fence) -> None:
        run, request, staging, error = self._run, self._request, self._staging, fence.error
        dispatcher, target = self._dispatcher, self._target
        run.untrack(request)
        if staging is None:
            target.leave(request.started or (None if error else self._submitted))
        for slot in request.outputs:
            if error is None and slot.array is None and slot.buffer is None:
                error = Error("it reported success without filling its outputs")
        if record := self._record:
            record.started, record.ended = request.started, time.monotonic()
            record.hardware_seconds = request.hardware_seconds if request.timed else None
            record.error = None if error is None else str(error)
        if error is None and self._probing:
            target.vitals.succeeded(dispatcher.backoff)
        if run.stop.done():
            self._done.settle(run.stop.error)
        elif error is not None:
            if is_devices_fault(error) and not isinstance(error, HangError):  # A hang is already counted.
                target.vitals.failed(error, dispatcher.backoff, deaths=target.deaths)
            run.then((), partial(self._fall_back, error), self._done)
        elif staging is not None:
            run.then((), partial(staging.copy_out, self._done), self._done)
        else:
            self._done.settle(None)
        if self._held:
            run.release()
        if not target.takes_fences:
            target.vitals.turnstile.leave()

    def _reconsider(self) -> None:
        dispatcher = self._dispatcher
        if dispatcher.spares.devices and (error := dispatcher.vitals.objection(dispatcher.backoff)):
            self._fall_back(error.within("it was not tried, after this failure"), tried=False)
        else:
            self._probe()

    def _probe(self) -> None:
        def resume() -> None:
            if renewal and renewal.error:
                self._fall_back(renewal.error)
            else:
                self.launch()

        self._probing = True
        if renewal := self._dispatcher.renewal():
            renewal.add_callback(lambda _: self._run.then((), resume, self._done))
        else:
            resume()

    def _fall_back(self, failure: Error, *, tried: bool = True) -> None:
        """The caller holds the run."""
        run, dispatcher, done = self._run, self._dispatcher, self._done
        error = failure.within(f"{run.name}, step {dispatcher.index} on {dispatcher.step.device.name}")
        if not dispatcher.spares.devices or not is_devices_fault(error):
            run.fail(error, done)
            return

        def resume() -> None:
            if job.error is None:
                dispatcher.report(run, error, stand_in := job.value)
                call = partial(stand_in.call, run, stand_in.plan.main, self._inputs, self._outputs, done)
                run.then(self._waits, call, done)
            elif tried:
                run.fail(error, done)
            else:
                self._probe()  # A device in doubt is better than none.

        done.follows = None
        job = dispatcher.stand_in()
        job.add_callback(lambda _: run.then((), resume, done))


def _are_sized(inputs: Sequence[Slot], outputs: Sequence[Slot]) -> bool:
    unknown = any(slot.array is None for slot in outputs)
    return not unknown and all(slot.array is None or slot.array.size for slot in (*inputs, *outputs))
