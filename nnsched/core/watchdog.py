"""Tells work that hangs from work that is queued or waiting, for local and remote devices alike."""

import threading
from collections.abc import Callable, Sequence

from nnsched.core.errors import require
from nnsched.core.fence import Fence
from nnsched.core.numbers import plain_number

_SWEEPS_PER_TIMEOUT = 4


class Watched(Fence):
    """One piece of work that a device has been given. It signals when the work ends or is given up."""

    ready: float | None = None
    """When it was first seen to have nothing to wait for."""
    stopped: float | None = None
    """When the device was told to stop it."""

    def __init__(
        self, waits: Sequence[Fence] = (), started: Callable[[], float | None] = lambda: None
    ) -> None:
        """`started` tells when the device began the work, if that is known."""
        super().__init__()
        self.waits, self.started = waits, started


class Watchlist:
    """The work that one device has not yet returned. It has no clock or lock of its own."""

    def __init__(self) -> None:
        self._pending: set[Watched] = set()
        self.given_up: set[Watched] = set()
        self._progress = 0.0

    def add(self, work: Watched) -> None:
        self._pending.add(work)

    def remove(self, work: Watched, now: float, *, succeeded: bool) -> None:
        if succeeded or work.started() is not None:  # Even a hung device may drop work that it never began.
            self._progress = now
        self._pending.discard(work)
        self.given_up.discard(work)

    def longest_stall(self, now: float) -> float:
        """The longest that any work has run, or has been ready while the device finished nothing."""
        earliest = now
        for work in self._pending:
            if work.ready is None and all(fence.done() for fence in work.waits):
                work.ready = now
            if (since := work.started()) is None:
                since = now if work.ready is None else max(work.ready, self._progress)
            earliest = min(earliest, since, work.stopped or now)
        return now - earliest

    def give_up(self) -> set[Watched]:
        """Takes all of the work, since what has not hung is queued behind what has."""
        pending, self._pending = self._pending, set()
        self.given_up |= pending
        return pending


def check_hang_timeout(timeout: object) -> None:
    valid = timeout is None or (isinstance(number := plain_number(timeout), int | float) and number > 0)
    require(valid, f"hang_timeout must be a positive number of seconds or None, not {timeout!r}")


class Watchdog:
    """A thread that calls `sweep(timeout)` several times in each timeout. With no timeout it never runs."""

    def __init__(self, timeout: float | None, sweep: Callable[[float], object]) -> None:
        self.timeout, self._sweep = timeout, sweep
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Only the first call has an effect."""
        if self._thread is None and self.timeout is not None:
            with self._lock:
                if self._thread is None and not self._closed.is_set():
                    self._thread = threading.Thread(
                        target=self._patrol, args=[self.timeout], name="nnsched watchdog", daemon=True
                    )
                    self._thread.start()

    def _patrol(self, timeout: float) -> None:
        while not self._closed.wait(min(timeout / _SWEEPS_PER_TIMEOUT, threading.TIMEOUT_MAX)):
            self._sweep(timeout)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._thread is not None:
            self._thread.join()
