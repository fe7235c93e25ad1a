"""What a runtime knows of one device: its work, its failures, and the steps that are prepared on it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from nnsched.core.errors import Error, ResultCode
from nnsched.core.levels import FeatureLevel
from nnsched.devices.interface import Device, PreparedStep
from nnsched.runtime.backoff import Backoff
from nnsched.runtime.turnstile import Turnstile
from nnsched.runtime.watch import HangError, Watch, Watchlist

_log = logging.getLogger("nnsched")

State = Literal["well", "failing", "hung", "dead"]


@dataclass(frozen=True, slots=True)
class DeviceStatistics:
    requests: int
    """Runs of steps that it has been handed."""
    failures: int
    fallbacks: int
    """Runs of its steps that went to other devices."""
    in_flight: int
    busy_seconds: float
    """The time in which it was at work on at least one request that has since returned."""
    state: State


class Vitals:
    """A hang or a death keeps all runs off the device. Another failure keeps off only that step's."""

    def __init__(self, device: Device, clock: Callable[[], float]) -> None:
        self.device, self.clock = device, clock
        self.lock = threading.Lock()
        self.state: State = "well"
        self.backoff, self.turnstile = Backoff(), Turnstile()
        self.runs, self.calls = Watchlist(), Watchlist()
        self.deaths = self.requests = self.failures = self.fallbacks = self.in_flight = 0
        self.busy_seconds = 0.0
        self.busy_spells: deque[tuple[float, float]] = deque(maxlen=256)

    def statistics(self) -> DeviceStatistics:
        with self.lock:
            counts = self.requests, self.failures, self.fallbacks, self.in_flight
            return DeviceStatistics(*counts, self.busy_seconds, self.state)

    def stuck(self) -> HangError | None:
        """It gets nothing more while it holds work that hung, which bounds the memory and threads lost."""
        if self.runs.given_up or self.calls.given_up:
            return HangError("it hung, and has not yet returned")
        return None

    def objection(self, step: Backoff) -> Error | None:
        """Why a run of the step should go elsewhere. Without one, that run is the probe."""
        now = self.clock()
        with self.lock:
            backoffs = [self.backoff, step] if self.state in ("hung", "dead") else [step]
            for error in (self.stuck(), *(each.objection(now) for each in backoffs)):
                if error:
                    return error
            for each in backoffs:
                each.probe(now)
        return None

    def failed(self, error: Error, step: Backoff | None = None, *, deaths: int | None = None) -> None:
        """`deaths` is the count when the step was prepared: old steps bring no news of a death."""
        now = self.clock()
        with self.lock:
            self.failures += 1
            if error.code is ResultCode.DEAD_OBJECT:
                if deaths in (None, self.deaths):
                    self.deaths, self.state = self.deaths + 1, "dead"
                    self.backoff.fail(error, now)
            elif step is not None:  # A failure to answer or prepare may concern just the model at hand.
                step.fail(error, now)
                if self.state != "hung" or not self.stuck():
                    self.state = "failing"
                    self.backoff.fail(error, now)

    def succeeded(self, step: Backoff) -> None:
        """A request that was handed over in spite of some failure has come back right."""
        with self.lock:
            step.error = None
            if self.state == "well" or self.stuck():
                return
            self.state, self.backoff.error = "well", None
        _log.info("device %s is well again", self.device.name)

    def unwatch(self, watchlist: Watchlist, watch: Watch, error: Error | None) -> bool:
        """The device has returned the work. Says whether that was in time."""
        with self.lock:
            watchlist.remove(watch, self.clock(), succeeded=error is None)
        return watch.settle(error)

    def sweep(self, timeout: float) -> None:
        """Gives up on work that has hung."""
        for watchlist in (self.runs, self.calls):
            with self.lock:
                if watchlist.longest_stall(now := self.clock()) <= timeout:
                    continue
                error, watches = HangError(f"it hung for more than {timeout:g} s"), watchlist.give_up()
                self.failures, self.state = self.failures + 1, "hung"
                self.backoff.fail(error, now)
            _log.warning("device %s: %s", self.device.name, error)
            for watch in watches:
                watch.settle(error)


class Target:
    """A step as prepared on one device. It is freed when its net and all its requests are done."""

    def __init__(self, vitals: Vitals, prepared: PreparedStep) -> None:
        self.vitals, self.device, self.prepared = vitals, vitals.device, prepared
        self.deaths = vitals.deaths
        """The step is dead once the device's count differs."""
        self.takes_any_size = self.device.feature_level >= FeatureLevel.HIDL_1_2
        self.takes_fences = self.device.feature_level >= FeatureLevel.HIDL_1_3
        """And priorities and deadlines."""
        self.takes_padding = self.device.feature_level >= FeatureLevel.AIDL_1
        self._users = 1

    def enter(self) -> bool:
        """Counts a request in, unless the step has been freed."""
        vitals = self.vitals
        with vitals.lock:
            if not self._users:
                return False
            self._users += 1
            vitals.requests += 1
            vitals.in_flight += 1
        return True

    def leave(self, started: float | None) -> None:
        """Counts a request out. `started` is None if the device never began it."""
        vitals = self.vitals
        with vitals.lock:
            vitals.in_flight -= 1
            if started is not None:
                spells, now = vitals.busy_spells, time.monotonic()
                while spells and spells[-1][1] > started:  # Requests that overlap make one spell.
                    begin, end = spells.pop()
                    vitals.busy_seconds -= end - begin
                    started = min(started, begin)
                spells.append((started, now))
                vitals.busy_seconds += now - started
            if self._users > 1:
                self._users -= 1
                return
        self.release()

    def release(self) -> None:
        with self.vitals.lock:
            self._users -= 1
            if self._users:
                return
        try:
            self.prepared.close()
        except Exception:
            _log.exception("device %s failed to free a step", self.device.name)
