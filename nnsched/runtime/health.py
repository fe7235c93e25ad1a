"""Keeps the vitals of a runtime's devices, and watches those that might hang."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from nnsched.core.errors import (
    BadDataError,
    BadStateError,
    DeadlineError,
    Error,
    ResultCode,
    as_error,
    require,
)
from nnsched.devices.interface import Device, DeviceType, PreparedStep
from nnsched.runtime.vitals import DeviceStatistics, Vitals
from nnsched.runtime.watch import HangError, Watch, Watchlist

T = TypeVar("T")

_SWEEPS_PER_TIMEOUT = 4


class Health:
    def __init__(
        self,
        devices: Sequence[Device],
        hang_timeout: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        valid = hang_timeout is None or (isinstance(hang_timeout, int | float) and hang_timeout > 0)
        require(valid, f"hang_timeout must be a positive number of seconds or None, not {hang_timeout!r}")
        self.vitals = {device: Vitals(device, clock) for device in devices}
        self._timeout, self._clock = hang_timeout, clock
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._watchdog: threading.Thread | None = None
        self._callers: dict[Watch, threading.Thread] = {}

    def objection(self, device: Device) -> str | None:
        """Why new plans should do without the device."""
        vitals = self.vitals[device]
        well = (each for each in self.vitals.values() if each.state == "well")
        last_resort = device.type is DeviceType.CPU or not any(well)
        error = vitals.stuck() or (None if last_resort else vitals.backoff.objection(self._clock()))
        return None if error is None else f"it was not asked, after this failure: {error}"

    def call(self, device: Device, method: Callable[[], T]) -> T:
        """Calls one of the device's slow methods, gives up if it hangs, and remembers a failure."""
        vitals = self.vitals[device]
        if hang := vitals.stuck():
            raise hang
        try:
            watched = self._timeout is not None and not device.stops_promptly
            return self._call_aside(vitals, method) if watched else method()
        except Exception as failure:
            if is_devices_fault(error := as_error(failure)) and not isinstance(error, HangError):
                vitals.failed(error)
            raise

    def _call_aside(self, vitals: Vitals, method: Callable[[], T]) -> T:
        watch, values = Watch(), []

        def perform() -> None:
            try:
                values.append(value := method())
            except BaseException as failure:
                vitals.unwatch(vitals.calls, watch, as_error(failure))
            else:
                if not vitals.unwatch(vitals.calls, watch, None) and isinstance(value, PreparedStep):
                    value.close()

        thread = threading.Thread(target=perform, name="nnsched compile", daemon=True)
        self.watch(vitals, vitals.calls, watch)
        with self._lock:
            if self._closed.is_set():
                raise BadStateError("the runtime is closed")
            self._callers[watch] = thread
            thread.start()
        try:
            watch.wait_sync()
        finally:
            if not isinstance(watch.error, HangError | BadStateError):
                thread.join()
            with self._lock:
                del self._callers[watch]
        return values[0]

    def watch(self, vitals: Vitals, watchlist: Watchlist, watch: Watch) -> None:
        with vitals.lock:
            watchlist.add(watch)
        if self._watchdog is None and self._timeout is not None:
            with self._lock:
                if self._watchdog is None and not self._closed.is_set():
                    thread = threading.Thread(target=self._patrol, name="nnsched watchdog", daemon=True)
                    thread.start()
                    self._watchdog = thread

    def _patrol(self) -> None:
        assert self._timeout is not None
        while not self._closed.wait(min(self._timeout / _SWEEPS_PER_TIMEOUT, threading.TIMEOUT_MAX)):
            self.sweep()

    def sweep(self) -> None:
        if self._timeout is not None:
            for vitals in self.vitals.values():
                vitals.sweep(self._timeout)

    def statistics(self) -> dict[str, DeviceStatistics]:
        return {device.name: vitals.statistics() for device, vitals in self.vitals.items()}

    def close(self, patience: float = 0.5) -> None:
        """Ends its threads. One that is inside a device gets `patience` seconds, unless it has hung."""
        with self._lock:
            self._closed.set()
            callers = dict(self._callers)
        for watch in callers:
            watch.settle(BadStateError("the runtime was closed"))
        end = time.monotonic() + patience
        for thread in callers.values():
            thread.join(max(end - time.monotonic(), 0))
        if self._watchdog is not None:
            self._watchdog.join()


def is_devices_fault(error: Error) -> bool:
    """As opposed to the arguments' or the clock's, which would be the same on any device."""
    short = error.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE
    return not short and not isinstance(error, BadDataError | DeadlineError)
