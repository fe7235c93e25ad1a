"""Tells a device that hangs from one that is busy or waiting. It has no clock, lock or thread of its own."""

from collections.abc import Sequence

from nnsched.core.errors import Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.devices.interface import Request


class HangError(Error):
    code = ResultCode.UNAVAILABLE_DEVICE


class Watch(Fence):
    """Signals as the work does, or fails with a `HangError` before that."""

    def __init__(self, request: Request | None = None, waits: Sequence[Fence] = ()) -> None:
        super().__init__()
        self.request, self.waits = request, waits
        self.ready: float | None = None
        """When it was first seen to have nothing to wait for."""

    @property
    def started(self) -> float | None:
        return self.request.started if self.request else None


class Watchlist:
    """Work that one device has been given and has not returned."""

    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self.given_up: set[Watch] = set()
        self._progress = 0.0

    def add(self, watch: Watch) -> None:
        self._watches.add(watch)

    def remove(self, watch: Watch, now: float, *, succeeded: bool) -> None:
        if succeeded or watch.started is not None:  # Even a hung device may drop work that it never began.
            self._progress = now
        self._watches.discard(watch)
        self.given_up.discard(watch)

    def longest_stall(self, now: float) -> float:
        """Work that is not known to have begun counts only the time in which nothing else was finished."""
        earliest = now
        for watch in self._watches:
            if watch.ready is None and all(fence.done() for fence in watch.waits):
                watch.ready = now
            if (started := watch.started) is not None:
                earliest = min(earliest, started)
            elif watch.ready is not None:
                earliest = min(earliest, max(watch.ready, self._progress))
        return now - earliest

    def give_up(self) -> set[Watch]:
        """All of it, since what has not hung is queued behind what has."""
        watches, self._watches = self._watches, set()
        self.given_up |= watches
        return watches
