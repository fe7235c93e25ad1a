"""Hands one step to its device, as far as that device's level and promises go, and to another if it fails."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnsched.core.errors import BadDataError, DeadlineError, Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.interface import Device, PreparedStep, Request, Slot
from nnsched.graph.types import Array
from nnsched.memory.preference import round_up
from nnsched.plan.plan import Fallback, Step
from nnsched.plan.support import ask
from nnsched.runtime.buffers import Borrowed, Pools, Unpadded
from nnsched.runtime.compilation import prepare
from nnsched.runtime.health import Health
from nnsched.runtime.run import Run
from nnsched.runtime.threads import Background, Job
from nnsched.runtime.trace import StepRecord, stamp

_log = logging.getLogger("nnsched")


class Target:
    """A step as prepared on one device. It is freed when its net and all abandoned requests are done."""

    def __init__(self, device: Device, prepared: PreparedStep) -> None:
        self.device, self.prepared = device, prepared
        self.takes_any_size = device.feature_level >= FeatureLevel.HIDL_1_2
        self.takes_fences = device.feature_level >= FeatureLevel.HIDL_1_3
        """And priorities and deadlines."""
        self.takes_padding = device.feature_level >= FeatureLevel.AIDL_1
        self._lock = threading.Lock()
        self._users = 1

    def retain(self) -> None:
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        try:
            self.prepared.close()
        except Exception:
            _log.exception("device %s failed to free a step", self.device.name)


@dataclass(frozen=True, slots=True)
class Spares:
    """The devices that may stand in for one that fails, best first, and the means to prepare them."""

    devices: Sequence[Device]
    preference: ExecutionPreference
    background: Background
    health: Health


class Dispatcher:
    def __init__(self, step: Step, prepared: PreparedStep, pools: Pools, spares: Spares) -> None:
        self.step, self.pools = step, pools
        self.target = Target(step.device, prepared)
        self._spares = spares
        self._lock = threading.Lock()
        self._stand_in: Job[Target] | None = None

    def close(self) -> None:
        self.target.release()
        if (job := self._stand_in) and not job.settle(Error("the model was closed")) and not job.error:
            job.value.release()

    def stand_in(self) -> Job[Target] | None:
        """The step on another device. It is prepared when first needed, and kept."""
        others = [device for device in self._spares.devices if device is not self.step.device]
        with self._lock:
            if others and (self._stand_in is None or self._stand_in.error):
                self._stand_in = self._spares.background.start(partial(self._find, others), Target.release)
            return self._stand_in

    def _find(self, devices: Sequence[Device], job: Job[Target]) -> Target:
        graph = self.step.graph
        for device in devices:
            job.checkpoint()
            try:
                answers = ask(device, graph)
                if all(answers[operation] is None for operation in graph.operations):
                    return Target(device, prepare(device, graph, self._spares.preference))
            except Exception as failure:
                _log.warning(
                    "device %s cannot stand in for %s: %s", device.name, self.step.device.name, failure
                )
        raise Error("no other device takes the step")


class Dispatch:
    """One step of one run. `done` fails only for good, so later steps may wait on it through a fallback."""

    __slots__ = ("_dispatcher", "_done", "_inputs", "_outputs", "_record", "_run")

    def __init__(
        self, dispatcher: Dispatcher, run: Run, inputs: Sequence[Slot], outputs: Sequence[Slot], done: Fence
    ) -> None:
        self._dispatcher, self._run, self._done = dispatcher, run, done
        self._inputs, self._outputs = inputs, outputs
        self._record: StepRecord | None = None

    def launch(self, target: Target, waits: Sequence[Fence]) -> None:
        """The caller holds the run."""
        run, device = self._run, target.device
        if waits and not target.takes_fences:
            run.then(waits, partial(self.launch, target, ()), self._done)
            return
        inputs, outputs, wait_for, staging = self._inputs, self._outputs, waits, None
        if not device.stops_promptly:
            staging = _Staging(self._dispatcher, inputs, outputs)
            inputs, outputs = staging.inputs, staging.outputs
            wait_for = staging.copy_in(run, wait_for)
            run.stop.add_callback(self._abandon)
            target.retain()  # It may outlast the run, and even the net.
        elif not run.hold():
            self._abandon(run.stop)
            return
        if not target.takes_padding:
            inputs, outputs = list(map(Unpadded, inputs)), list(map(Unpadded, outputs))
        request = Request(inputs, outputs, run.stop, loop_timeout=run.loop_timeout)
        if target.takes_fences:
            request.deadline = run.deadline
            run.track(request)
        if traced := run.fence.record:
            self._record = StepRecord(self._dispatcher.step.index, device.name, time.monotonic())
            traced.steps.append(self._record)
            stamp(self._record, "ready", wait_for)
        try:
            if not target.takes_any_size:
                _check_sizes(request)
            fence = target.prepared.submit(request, wait_for)
            self._done.follows = None if staging else (fence,)
            fence.add_callback(partial(self._returned, target, request, waits, staging))
        except Exception as failure:
            (fence := Fence()).fail(failure)
            self._returned(target, request, waits, staging, fence)

    def _abandon(self, stop: Fence) -> None:
        self._done.settle(stop.error)

    def _returned(
        self,
        target: Target,
        request: Request,
        waits: Sequence[Fence],
        staging: "_Staging | None",
        fence: Fence,
    ) -> None:
        run, error = self._run, fence.error
        run.untrack(request)
        for slot in request.outputs:
            if error is None and slot.array is None:
                error = Error("it reported success without filling its outputs")
        if record := self._record:
            record.started, record.ended = request.started, time.monotonic()
            record.error = None if error is None else str(error)
        if staging is not None:
            run.stop.remove_callback(self._abandon)
            target.release()
        if run.stop.done():
            self._abandon(run.stop)
        elif error is not None:
            run.then((), partial(self._recover, target, waits, error), self._done)
        elif staging is not None:
            run.then((), partial(staging.copy_out, self._done), self._done)
        else:
            self._done.settle(None)
        if staging is None:
            run.release()

    def _recover(self, failed: Target, waits: Sequence[Fence], failure: Error) -> None:
        run, dispatcher = self._run, self._dispatcher
        error = failure.within(f"{run.name}, step {dispatcher.step.index} on {failed.device.name}")
        job = dispatcher.stand_in() if failed is dispatcher.target and _is_devices_fault(error) else None
        if job is None:
            run.fail(error, self._done)
            return

        def resume(_: Fence) -> None:
            if job.error is not None:
                run.fail(error, self._done)
                return
            run.fallbacks.append(Fallback(failed.device, "run", error, f"ran it on {job.value.device.name}"))
            _log.warning("%s", run.fallbacks[-1])
            run.then((), partial(self.launch, job.value, waits), self._done)

        job.add_callback(resume)


def _is_devices_fault(error: Error) -> bool:
    """As opposed to the arguments' or the clock's, which would be the same on any device."""
    short = error.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE
    return not short and not isinstance(error, BadDataError | DeadlineError)


def _check_sizes(request: Request) -> None:
    unknown = any(slot.array is None for slot in request.outputs)
    slots = (*request.inputs, *request.outputs)
    if unknown or any(slot.array is not None and not slot.array.size for slot in slots):
        raise Error("a tensor whose size is zero or unknown needs feature level 29")


class _Staging:
    """Stands between the caller's memory and a device that might not let go of it in time."""

    def __init__(self, dispatcher: Dispatcher, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> None:
        self._pools, self._preference = dispatcher.pools, dispatcher.step.preference
        self._taken: list[Array] = []
        self.inputs: Sequence[Slot] = [Slot() if isinstance(slot, Borrowed) else slot for slot in inputs]
        self.outputs: Sequence[Slot] = [Slot() if isinstance(slot, Borrowed) else slot for slot in outputs]
        self._in = [pair for pair in zip(inputs, self.inputs, strict=True) if pair[0] is not pair[1]]
        self._out = [pair for pair in zip(outputs, self.outputs, strict=True) if pair[0] is not pair[1]]
        for theirs, ours in self._out:
            self._reserve(ours, theirs)

    def _reserve(self, ours: Slot, theirs: Slot) -> None:
        if (like := theirs.array) is not None:
            self._taken.append(pool := self._pools.take(round_up(like.nbytes, self._preference.padding)))
            ours.array, ours.padding = np.ndarray(like.shape, like.dtype, pool), len(pool) - like.nbytes

    def copy_in(self, run: Run, waits: Sequence[Fence]) -> Sequence[Fence]:
        """Returns what the device must wait for instead. Inputs count only once `waits` have signalled."""

        def copy() -> None:
            for theirs, ours in self._in:
                self._reserve(ours, theirs)
                if theirs.array is not None:
                    ours.fill(theirs.array)
            copied.signal()

        copied = Fence()
        if not waits:
            copy()
            return ()
        run.then(waits, copy, copied)
        return (copied,)

    def copy_out(self, done: Fence) -> None:
        for theirs, ours in self._out:
            assert ours.array is not None
            theirs.fill(ours.array)
        self._pools.give_back(self._taken)
        done.settle(None)
