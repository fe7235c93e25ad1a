"""The runtime: a set of devices, and the models compiled for them."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self, get_args

from nnsched.core.errors import (
    BadDataError,
    BadStateError,
    CancelledError,
    DeadlineError,
    Error,
    as_error,
    concerning,
    require,
)
from nnsched.core.fence import Fence
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.interface import Device
from nnsched.model.load import load
from nnsched.model.model import Model
from nnsched.ops.inference import with_shapes
from nnsched.plan.cost import in_canonical_order
from nnsched.plan.plan import Placement
from nnsched.runtime import process
from nnsched.runtime.arguments import compile_shapes
from nnsched.runtime.compilation import CompileOptions, compile_graph
from nnsched.runtime.dispatch import Spares
from nnsched.runtime.health import Health
from nnsched.runtime.independence import row_shapes
from nnsched.runtime.interrupts import Uninterrupted
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.net import Net
from nnsched.runtime.options import deadline_of, member, seconds
from nnsched.runtime.rehearsal import rehearse
from nnsched.runtime.roster import Roster
from nnsched.runtime.statistics import Statistics
from nnsched.runtime.submission import Services
from nnsched.runtime.threads import Background, Job
from nnsched.runtime.waiting import give_up

_log = logging.getLogger("nnsched")
_MAX_BATCH = 1024
_PATIENCE, _HASTY_PATIENCE = 5.0, 0.5
"""Seconds that closing waits for compilations, which nothing interrupts inside a device; and after Ctrl-C."""

Source = Model | str | os.PathLike[str] | bytes
InputShapes = Sequence[Sequence[int]] | Mapping[str, Sequence[int]]


class Runtime:
    """Owns all background work until it is closed. It is tied to no task, thread or event loop.

    It chooses among `devices`, by default this machine's, and falls back within them unless it is
    `strict`. Each net may have `queue_limit` runs of each priority in flight.
    """

    def __init__(
        self,
        devices: Iterable[Device] | None = None,
        *,
        strict: bool = False,
        queue_limit: int = 1024,
        hang_timeout: float | None = 30.0,
    ) -> None:
        require(isinstance(queue_limit, int) and queue_limit > 0, "queue_limit must be a positive integer")
        require(seconds(hang_timeout, "hang_timeout") > 0, "hang_timeout must be above zero, or None")
        self.devices = _distinct([CpuDevice()] if devices is None else devices)
        process.require_own(self.devices)
        self._strict, self._patience = strict, _PATIENCE
        self._services, self._background = Services(queue_limit), Background()
        self._health = Health(self.devices, None if hang_timeout == math.inf else hang_timeout)
        self._roster = Roster()
        self._closing, self._closed = threading.Lock(), Fence()
        for at, device in enumerate(self.devices):
            try:
                device.open()
            except Exception as failure:
                _close_all(self.devices[:at])
                raise as_error(failure).within(f"device {device.name} failed to open") from failure
        process.open_runtimes.add(self)

    async def compile(
        self,
        model: Source,
        *,
        shapes: InputShapes | None = None,
        devices: Iterable[Device | str] | None = None,
        placement: Placement = "cost",
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        max_batch: int = 1,
        timeout: float | None = None,
        deadline: float | None = None,
    ) -> Net:
        """Plans a model or a model file and prepares its steps, off the event loop.

        `shapes` are those to plan for, in order or by name. `devices` picks from the runtime's, and
        rules out fallback. Runs that wait may be merged into batches of up to `max_batch` rows.
        If this is cancelled or misses its deadline, what was prepared is freed in the background.
        """
        options = self._options(devices, placement, preference)
        job = self._start_compiling(model, shapes, options, max_batch, deadline_of(timeout, deadline))
        try:
            await job
        except BaseException:
            _abandon(job)
            raise
        return Net(job.value)

    def compile_sync(
        self,
        model: Source,
        *,
        shapes: InputShapes | None = None,
        devices: Iterable[Device | str] | None = None,
        placement: Placement = "cost",
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        max_batch: int = 1,
        timeout: float | None = None,
        deadline: float | None = None,
    ) -> Net:
        options = self._options(devices, placement, preference)
        job = self._start_compiling(model, shapes, options, max_batch, deadline_of(timeout, deadline))
        try:
            job.wait_sync()
        except BaseException:
            _abandon(job)
            raise
        return Net(job.value)

    def _options(
        self, devices: Iterable[Device | str] | None, placement: Placement, preference: ExecutionPreference
    ) -> CompileOptions:
        require(placement in get_args(Placement), f"placement must be 'cost' or 'android', not {placement!r}")
        return CompileOptions(
            self.devices if devices is None else self._pick(devices),
            placement,
            member(ExecutionPreference, preference),
            may_fall_back=devices is None and not self._strict,
            health=self._health,
        )

    def _pick(self, wanted: Iterable[Device | str]) -> tuple[Device, ...]:
        def find(key: Device | str) -> Device:
            for device in self.devices:
                if device is key or device.name == key:
                    return device
            raise BadDataError(f"{key!r} is not one of this runtime's devices, {list(self.devices)}")

        require(isinstance(wanted, Iterable) and not isinstance(wanted, str), "devices must be a list")
        return _distinct(map(find, wanted))

    def _start_compiling(
        self,
        source: Source,
        shapes: InputShapes | None,
        options: CompileOptions,
        max_batch: int,
        deadline: float | None,
    ) -> Job[Launcher]:
        valid = isinstance(max_batch, int) and 1 <= max_batch <= _MAX_BATCH
        require(valid, f"max_batch must be a whole number from 1 to {_MAX_BATCH}, not {max_batch!r}")
        late = DeadlineError("the compilation missed its deadline")
        if deadline is not None and deadline <= time.monotonic():
            raise late
        job = self._background.start(partial(self._compile, source, shapes, options, max_batch), _discard)
        if deadline is not None:
            self._services.alarms.set(deadline, partial(job.settle, late), unless=job)
        return job

    def _compile(
        self,
        source: Source,
        shapes: InputShapes | None,
        options: CompileOptions,
        max_batch: int,
        job: Job[Any],
    ) -> Launcher:
        model = source if isinstance(source, Model) else load(source)
        unmergeable = f"{model.name} cannot be compiled with max_batch"
        with concerning(model.name):
            graph = model.graph if shapes is None else with_shapes(model.graph, compile_shapes(model, shapes))
        with concerning(unmergeable):
            rows = row_shapes(model, graph) if max_batch > 1 else ()
        with concerning(model.name):
            plan, prepared = compile_graph(model.name, graph, options, job)
        others = in_canonical_order(self.devices) if options.may_fall_back else []
        spares = Spares(others, options.preference, self._background, self._health)
        launcher = Launcher(model, plan, prepared, spares, self._services, max_batch)
        self._roster.add(launcher)
        launcher.freed.add_callback(lambda _: self._roster.retire(launcher))
        try:
            if launcher.batcher:
                rehearse(launcher.batcher, rows, job)
        except Exception as failure:
            _discard(launcher)
            raise as_error(failure).within(unmergeable) from failure.__cause__
        return launcher

    def statistics(self) -> Statistics:
        return Statistics(
            MappingProxyType(self._roster.statistics()), MappingProxyType(self._health.statistics())
        )

    async def aclose(self) -> None:
        """Cancels all runs and compilations, and ends all threads. A cancellation waits for that."""
        closer = threading.Thread(target=self._wind_down, args=[self._stop()], name="nnsched close")
        closer.start()
        try:
            await self._closed
        except BaseException as interruption:
            await give_up(self._closed, lambda _: None, interruption)
            raise
        finally:
            closer.join()

    def close(self) -> None:
        self._wind_down(self._stop())
        self._closed.wait_sync()

    def _stop(self) -> list[Launcher]:
        reason = CancelledError("the runtime was closed", BadStateError.code)
        self._background.abandon(reason)
        launchers = self._roster.open()
        with Uninterrupted():
            for run in [run for launcher in launchers for run in launcher.admission.close()]:
                run.abort(reason.within(run.name))
        return launchers

    def _wind_down(self, launchers: Sequence[Launcher]) -> None:
        """Blocks. Only the first call has anything to do."""
        if not self._closing.acquire(blocking=False):
            return
        try:
            for launcher in launchers:
                launcher.freed.wait_sync()
            self._health.close()
            self._background.join(self._patience)
            self._services.alarms.close()
            _close_all(self.devices)
            for notice in list(self._services.notices):
                notice.log()
        finally:
            process.open_runtimes.discard(self)
            self._closed.signal()

    def _orphan(self, error: Error) -> None:
        """In the child of a fork, which has none of the threads: all work fails, and closing does nothing."""
        self._closing.acquire(blocking=False)
        self._closed.orphan(None)
        self._background.orphan(error)
        self._roster.orphan(error)
        for notice in self._services.notices:
            notice.dismiss()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._hurry_after(kind)
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._hurry_after(kind)
        await self.aclose()

    def _hurry_after(self, kind: type[BaseException] | None) -> None:
        if kind is not None and not issubclass(kind, Exception):
            self._patience = _HASTY_PATIENCE

    def __repr__(self) -> str:
        return f"<Runtime on {', '.join(device.name for device in self.devices)}>"


def _distinct(devices: Iterable[Device]) -> tuple[Device, ...]:
    listed = tuple(devices) if isinstance(devices, Iterable) else ()
    valid = listed and all(isinstance(device, Device) for device in listed)
    require(valid, "devices must be a list of at least one device, such as [CpuDevice()]")
    require(len(set(listed)) == len(listed), f"a device is listed twice in {list(listed)}")
    return listed


def _close_all(devices: Sequence[Device]) -> None:
    for device in devices:
        try:
            device.close()
        except Exception:
            _log.exception("device %s failed to close", device.name)


def _abandon(job: Job[Launcher]) -> None:
    if not job.settle(CancelledError("the compilation was cancelled")) and job.error is None:
        _discard(job.value)


def _discard(launcher: Launcher) -> None:
    launcher.admission.close()
