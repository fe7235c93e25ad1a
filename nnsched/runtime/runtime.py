"""The runtime: a set of devices, and the models compiled for them."""

import time
from collections.abc import Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Self, get_args

from nnsched.core.errors import (
    BadDataError,
    DeadlineError,
    require,
)
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.interface import Costs, Device
from nnsched.plan.cost import in_canonical_order
from nnsched.plan.plan import Placement
from nnsched.runtime.assembly import InputShapes, Source, assemble, discard
from nnsched.runtime.calibration import calibrate
from nnsched.runtime.compilation import CompileOptions
from nnsched.runtime.dispatch import Spares
from nnsched.runtime.health import Health
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.lifetime import Lifetime
from nnsched.runtime.net import Net
from nnsched.runtime.options import deadline_of, member
from nnsched.runtime.statistics import Statistics
from nnsched.runtime.threads import Job

_MAX_BATCH = 1024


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
        self.devices = _distinct([CpuDevice()] if devices is None else devices)
        self._strict, self._health = strict, Health(self.devices, hang_timeout)
        self._lifetime = Lifetime(self.devices, self._health, queue_limit)
        self._measured: Mapping[Device, Costs] = {}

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
        return Net(await job.result())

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
        return Net(job.result_sync())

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
            measured=self._measured,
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
        lifetime, others = self._lifetime, in_canonical_order(self.devices) if options.may_fall_back else []
        spares = Spares(others, options.preference, lifetime.background, self._health)
        work = partial(assemble, source, shapes, max_batch, options, spares, lifetime)
        job = lifetime.background.start(work, discard)
        if deadline is not None:
            lifetime.services.alarms.set(deadline, partial(job.settle, late), unless=job)
        return job

    async def calibrate(self) -> None:
        """Measures what work costs on each device, for later compilations. It is best done while they idle.

        If this is cancelled, the costs stay as they were.
        """
        self._measured = await self._start_calibrating().result()

    def calibrate_sync(self) -> None:
        self._measured = self._start_calibrating().result_sync()

    def _start_calibrating(self) -> Job[dict[Device, Costs]]:
        return self._lifetime.background.start(partial(calibrate, self.devices), lambda _: None)

    def statistics(self) -> Statistics:
        self._lifetime.require_own()
        models, devices = self._lifetime.roster.statistics(), self._health.statistics()
        return Statistics(MappingProxyType(models), MappingProxyType(devices))

    async def aclose(self) -> None:
        """Cancels all runs and compilations, and ends all threads. A cancellation waits for that."""
        await self._lifetime.aclose(hasty=False)

    def close(self) -> None:
        self._lifetime.close(hasty=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._lifetime.close(hasty=_is_interruption(kind))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._lifetime.aclose(hasty=_is_interruption(kind))

    def __repr__(self) -> str:
        return f"<Runtime on {', '.join(device.name for device in self.devices)}>"


def _distinct(devices: Iterable[Device]) -> tuple[Device, ...]:
    listed = tuple(devices) if isinstance(devices, Iterable) else ()
    valid = listed and all(isinstance(device, Device) for device in listed)
    require(valid, "devices must be a list of at least one device, such as [CpuDevice()]")
    require(len(set(listed)) == len(listed), f"a device is listed twice in {list(listed)}")
    return listed


def _is_interruption(kind: type[BaseException] | None) -> bool:
    return kind is not None and not issubclass(kind, Exception)
