"""The runtime's own threads: slow jobs that must stay off the event loop, and a clock for deadlines.

All are daemons, so that a device which hangs cannot keep the process from exiting.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from nnsched.core.errors import BadStateError, CancelledError, Error, as_error
from nnsched.core.fence import Fence

T = TypeVar("T")
R = TypeVar("R")

_WIDTH = 8
"""Threads for one batch of calls to devices."""


class Job(Fence, Generic[T]):
    """Has a `value` once it has succeeded. Failing it from outside tells its work to give up."""

    value: T
    discard: Callable[[T], object]

    async def result(self) -> T:
        """If this is cancelled, the work is told to give up, and its value is discarded."""
        with self._wanted():
            await self
        return self.value

    def result_sync(self) -> T:
        with self._wanted():
            self.wait_sync()
        return self.value

    @contextmanager
    def _wanted(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not self.settle(CancelledError("the wait for it was cancelled")) and self.error is None:
                self.discard(self.value)
            raise

    def checkpoint(self) -> None:
        if self.error is not None:
            raise self.error


class Background:
    """Gives each job a thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[threading.Thread, Fence | None] = {}
        self._refusal: str | None = None

    def start(self, work: Callable[[Job[T]], T], discard: Callable[[T], object]) -> Job[T]:
        """`discard` receives a value that is no longer wanted by the time it is ready."""
        job: Job[T] = Job()
        job.discard = discard

        def perform() -> None:
            try:
                job.value = work(job)
            except BaseException as failure:
                job.settle(as_error(failure))
            else:
                if not job.settle(None):
                    discard(job.value)
            with self._lock:
                self._threads[thread] = None

        thread = threading.Thread(target=perform, name="nnsched compile", daemon=True)
        with self._lock:
            if self._refusal:
                raise BadStateError(self._refusal)
            self._threads = {each: its for each, its in self._threads.items() if each.is_alive()}
            self._threads[thread] = job
            thread.start()
        return job

    def abandon(self, reason: Error) -> None:
        """Fails the jobs in progress, and refuses new ones."""
        with self._lock:
            self._refusal = self._refusal or "the runtime is closed"
            jobs = [job for job in self._threads.values() if job]
        for job in jobs:
            job.settle(reason)

    def orphan(self, error: Error) -> None:
        """In the child of a fork."""
        self._lock, self._refusal = threading.Lock(), str(error)
        for job in filter(None, self._threads.values()):
            job.orphan(error)

    def join(self, patience: float) -> None:
        end = time.monotonic() + patience
        for thread in list(self._threads):
            thread.join(max(end - time.monotonic(), 0))


def concurrently(call: Callable[[T], R], items: Sequence[T]) -> list[R | Error]:
    """The result of each call, or its failure."""
    outcomes: dict[int, R | Error] = {}
    untaken = iter(range(len(items)))

    def serve() -> None:
        for at in untaken:
            try:
                outcomes[at] = call(items[at])
            except BaseException as failure:
                outcomes[at] = as_error(failure)

    count = min(len(items), _WIDTH) - 1
    threads = [threading.Thread(target=serve, name="nnsched compile", daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    serve()
    for thread in threads:
        thread.join()
    return [outcomes[at] for at in range(len(items))]


class Alarms:
    """Calls back at given times, on a thread that starts with the first alarm."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._times: list[tuple[float, int]] = []
        self._actions: dict[int, Callable[[], object]] = {}
        self._numbers = itertools.count()
        self._thread: threading.Thread | None = None
        self._closed = False

    def set(self, when: float, action: Callable[[], object], unless: Fence) -> None:
        """`when` is a `time.monotonic()` value. The alarm is withdrawn once `unless` has signalled."""
        if when <= time.monotonic():
            action()
            return
        with self._changed:
            number = next(self._numbers)
            if len(self._times) > 2 * len(self._actions) + 64:
                self._times = sorted(entry for entry in self._times if entry[1] in self._actions)
            if not self._times or when < self._times[0][0]:
                self._changed.notify()
            heapq.heappush(self._times, (when, number))
            self._actions[number] = action
            if self._thread is None and not self._closed:
                self._thread = threading.Thread(target=self._serve, name="nnsched deadlines", daemon=True)
                self._thread.start()
        unless.add_callback(lambda _: self._actions.pop(number, None))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        while action := self._next():
            action()
            del action  # It would keep its run's memory for as long as the next wait lasts.

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while not self._closed:
                delay = self._times[0][0] - time.monotonic() if self._times else threading.TIMEOUT_MAX
                if delay > 0:
                    self._changed.wait(min(delay, threading.TIMEOUT_MAX))
                elif action := self._actions.pop(heapq.heappop(self._times)[1], None):
                    return action
        return None
