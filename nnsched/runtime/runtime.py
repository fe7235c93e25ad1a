"""The runtime: a set of devices, and the models compiled for them."""

import logging
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, get_args

from nnsched.core.errors import BadDataError, BadStateError, CancelledError, as_error, concerning, require
from nnsched.core.fence import Fence
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.interface import Device
from nnsched.model.load import load
from nnsched.model.model import Model
from nnsched.ops.inference import with_shapes
from nnsched.plan.cost import in_canonical_order
from nnsched.plan.plan import Placement
from nnsched.runtime.arguments import compile_shapes
from nnsched.runtime.compilation import CompileOptions, compile_graph
from nnsched.runtime.dispatch import Spares
from nnsched.runtime.health import Health
from nnsched.runtime.launcher import Launcher, Services
from nnsched.runtime.net import Net
from nnsched.runtime.options import member
from nnsched.runtime.threads import Background, Job
from nnsched.runtime.waiting import attend

_log = logging.getLogger("nnsched")

Source = Model | str | os.PathLike[str] | bytes
InputShapes = Sequence[Sequence[int]] | Mapping[str, Sequence[int]]


class Runtime:
    """Owns all background work until it is closed. It is tied to no task, thread or event loop.

    It chooses among `devices`, by default this machine's, and falls back within them unless it is
    `strict`. Each net may have `queue_limit` runs in flight.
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
        self.devices = _distinct([CpuDevice()] if devices is None else devices)
        self._strict = strict
        self._services, self._background = Services(queue_limit), Background()
        self._health = Health(self.devices, hang_timeout)
        self._lock = threading.Lock()
        self._launchers: set[Launcher] = set()
        self._closing, self._closed = threading.Lock(), Fence()
        for at, device in enumerate(self.devices):
            try:
                device.open()
            except Exception as failure:
                _close_all(self.devices[:at])
                raise as_error(failure).within(f"device {device.name} failed to open") from failure

    async def compile(
        self,
        model: Source,
        *,
        shapes: InputShapes | None = None,
        devices: Iterable[Device | str] | None = None,
        placement: Placement = "cost",
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
    ) -> Net:
        """Plans a model or a model file and prepares its steps, off the event loop.

        `shapes` are those to plan for, in order or by name. `devices` picks from the runtime's, and
        rules out fallback. If this is cancelled, what was prepared is freed in the background.
        """
        job = self._start_compiling(model, shapes, devices, placement, preference)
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
    ) -> Net:
        job = self._start_compiling(model, shapes, devices, placement, preference)
        try:
            job.wait_sync()
        except BaseException:
            _abandon(job)
            raise
        return Net(job.value)

    def _start_compiling(
        self,
        source: Source,
        shapes: InputShapes | None,
        devices: Iterable[Device | str] | None,
        placement: Placement,
        preference: ExecutionPreference,
    ) -> Job[Launcher]:
        require(placement in get_args(Placement), f"placement must be 'cost' or 'android', not {placement!r}")
        options = CompileOptions(
            self.devices if devices is None else self._pick(devices),
            placement,
            member(ExecutionPreference, preference),
            may_fall_back=devices is None and not self._strict,
            health=self._health,
        )
        return self._background.start(lambda job: self._compile(source, shapes, options, job), _discard)

    def _pick(self, wanted: Iterable[Device | str]) -> tuple[Device, ...]:
        def find(key: Device | str) -> Device:
            for device in self.devices:
                if device is key or device.name == key:
                    return device
            raise BadDataError(f"{key!r} is not one of this runtime's devices, {list(self.devices)}")

        require(isinstance(wanted, Iterable) and not isinstance(wanted, str), "devices must be a list")
        return _distinct(map(find, wanted))

    def _compile(
        self, source: Source, shapes: InputShapes | None, options: CompileOptions, job: Job[Any]
    ) -> Launcher:
        model = source if isinstance(source, Model) else load(source)
        with concerning(model.name):
            graph = model.graph if shapes is None else with_shapes(model.graph, compile_shapes(model, shapes))
            plan, prepared = compile_graph(model.name, graph, options, job)
        others = in_canonical_order(self.devices) if options.may_fall_back else []
        spares = Spares(others, options.preference, self._background, self._health)
        launcher = Launcher(model, plan, prepared, spares, self._services)
        with self._lock:
            self._launchers.add(launcher)
        launcher.freed.add_callback(lambda _: self._forget(launcher))
        return launcher

    def _forget(self, launcher: Launcher) -> None:
        with self._lock:
            self._launchers.discard(launcher)

    async def aclose(self) -> None:
        """Cancels all runs and compilations, and ends all threads. A cancellation waits for that."""
        closer = threading.Thread(target=self._wind_down, args=[self._stop()], name="nnsched close")
        closer.start()
        try:
            await attend(self._closed, lambda _: None)
        finally:
            closer.join()

    def close(self) -> None:
        self._wind_down(self._stop())
        self._closed.wait_sync()

    def _stop(self) -> list[Launcher]:
        reason = CancelledError("the runtime was closed", BadStateError.code)
        self._background.abandon(reason)
        with self._lock:
            launchers = list(self._launchers)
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
            self._background.join()
            self._services.alarms.close()
            _close_all(self.devices)
            for notice in list(self._services.notices):
                notice.log()
        finally:
            self._closed.signal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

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
