"""The state of one run, which any thread may advance or stop."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from nnsched.core.errors import BadStateError, CancelledError, DeadlineError, Error, as_error
from nnsched.core.fence import Fence, all_of
from nnsched.core.policy import Priority
from nnsched.devices.interface import Request
from nnsched.plan.plan import Fallback
from nnsched.runtime.extras import Extras
from nnsched.runtime.trace import RunRecord, stamp

_log = logging.getLogger("nnsched")


class Notice:
    """Logs a failure when the last run that could have shown it is gone, unless somebody saw it."""

    def __init__(self, error: Error) -> None:
        self.log = weakref.finalize(self, _log.error, "nobody waited for a run that failed: %s", str(error))

    def dismiss(self) -> None:
        self.log.detach()


class RunFence(Fence):
    """Signalled by its run alone, since it promises that devices have let go of the caller's memory."""

    __slots__ = ("notice", "record", "run")

    def __init__(self, run: "Run") -> None:
        super().__init__()
        self.run: Run | None = run
        self.notice: Notice | None = None
        self.record: RunRecord | None = None

    @property
    def error(self) -> Error | None:
        if self._error is not None and self.notice is not None:
            self.notice.dismiss()
        return self._error

    def signal(self) -> None:
        raise BadStateError("an execution signals its own fence; to stop it, call its cancel()")

    def fail(self, error: BaseException) -> None:
        self.signal()


class Run:
    """Whatever may touch the caller's memory holds the run meanwhile.

    A run that was stopped grants no new holds, and fails its fence when the last one is released.
    """

    __slots__ = (
        "_holds",
        "_lock",
        "_notices",
        "_requests",
        "_upstream",
        "called",
        "deadline",
        "error",
        "extras",
        "fallbacks",
        "fence",
        "loop_timeout",
        "name",
        "on_promotion",
        "priority",
        "resident",
        "stop",
    )

    def __init__(
        self,
        name: str,
        priority: Priority,
        deadline: float | None,
        loop_timeout: float,
        notices: "weakref.WeakSet[Notice]",
    ) -> None:
        self.name, self.priority, self.deadline, self.loop_timeout = name, priority, deadline, loop_timeout
        self.fence = RunFence(self)
        self.stop = Fence()
        self.fallbacks: list[Fallback] = []
        self.called = 0.0
        self.error: Error | None = None
        """What it ended with. Reading this, unlike its fence's, does not count as having seen it."""
        self.on_promotion: Callable[[], object] | None = None
        self.extras: Extras | None = None
        self.resident = False
        """Whether any of its tensors is in a device's memory."""
        self._lock = threading.Lock()
        self._holds = 0
        self._requests: set[Request] = set()
        self._upstream: Sequence[RunFence] = ()
        self._notices = notices

    def hold(self) -> bool:
        with self._lock:
            if self.stop._error is not None:
                return False
            self._holds += 1
            return True

    def release(self) -> None:
        with self._lock:
            self._holds -= 1
            if self._holds or self.stop._error is None:
                return
        self._end(self.stop.error)

    def abort(self, error: Error) -> None:
        """Stops the run. The first reason is the one that it fails with."""
        if self.hold():
            self.stop.settle(error)
            self.release()

    def expire(self) -> None:
        self.abort(DeadlineError(f"{self.name}: the run missed its deadline"))

    def orphan(self, error: Error) -> None:
        """Fails it in the child of a fork."""
        self._lock, self.fence.run, self.error = threading.Lock(), None, error
        self.stop.orphan(error)
        self.fence.orphan(error)

    def finish(self, outcome: Fence) -> None:
        if (error := outcome._error) is None:
            self._end(None)
        else:
            self.abort(error)

    def _end(self, error: Error | None) -> None:
        fence = self.fence
        with self._lock:
            if fence.run is None:
                return
            fence.run, self._upstream, self.error = None, (), error
        if error is not None and fence.notice is None and not isinstance(error, CancelledError):
            fence.notice = Notice(error)
            self._notices.add(fence.notice)
        if (extras := self.extras) and extras.conclude:
            extras.conclude(error is None)
        if record := fence.record:
            record.ended, record.error = time.monotonic(), None if error is None else str(error)
        fence.settle(error)

    def then(self, waits: Sequence[Fence], action: Callable[[], object], done: Fence) -> None:
        """Acts under a hold once the fences have succeeded. On any failure it fails `done` instead."""
        if waits:
            ready = waits[0] if len(waits) == 1 else all_of(waits)
            ready.add_callback(partial(self._proceed, action, done))
        elif not self.hold():
            done.settle(self.stop.error)
        else:
            try:
                action()
            except Exception as failure:
                self.fail(as_error(failure).within(self.name), done)
            finally:
                self.release()

    def _proceed(self, action: Callable[[], object], done: Fence, ready: Fence) -> None:
        if ready.error is None:
            self.then((), action, done)
        else:
            done.settle(ready.error)

    def fail(self, error: Error, done: Fence) -> None:
        self.abort(error)
        done.settle(error)

    def depend_on(self, fences: Sequence[Fence]) -> Fence:
        """A fence that succeeds when all of these have, and fails if the run is stopped first."""
        self._upstream = upstream = [fence for fence in fences if isinstance(fence, RunFence)]
        _promote([fence.run for fence in upstream], self.priority)
        gate, joined = Fence(), all_of(fences)
        gate.follows = fences
        if record := self.fence.record:
            record.after += [fence.record for fence in upstream if fence.record]
            stamp(record, "ready", [joined])

        def arrive(_: Fence) -> None:
            if (error := joined.error) is not None and not self.stop.done():
                self.fence.notice = next((each.notice for each in upstream if each._error is error), None)
                self.abort(_caused_by(error, self.name))
            gate.settle(error and self.stop.error)

        joined.add_callback(arrive)
        self.stop.add_callback(lambda stop: joined.settle(stop.error))
        return gate

    def track(self, request: Request) -> None:
        """Keeps the request's priority in step with the run's."""
        with self._lock:
            self._requests.add(request)
            request.priority = self.priority

    def untrack(self, request: Request) -> None:
        with self._lock:
            self._requests.discard(request)

    def promote(self, priority: Priority) -> None:
        _promote([self], priority)


def _promote(pending: list[Run | None], priority: Priority) -> None:
    """Raises the runs, and all that they wait for, to at least that priority."""
    while pending:
        if (run := pending.pop()) is None:
            continue
        with run._lock:
            if run.priority >= priority:
                continue
            run.priority, requests = priority, list(run._requests)
            pending += [fence.run for fence in run._upstream]
        for request in requests:
            request.promote(priority)
        if (notify := run.on_promotion) is not None:
            notify()


def _caused_by(error: Error, name: str) -> Error:
    """The cause is the first failure, however long the chain of runs through which it came."""
    cause = error.__cause__ if type(error) in (Error, CancelledError) and error.__cause__ else error
    kind = CancelledError if isinstance(error, CancelledError) else Error
    failure = kind(f"{name}: something that the run depends on failed: {as_error(cause)}")
    failure.__cause__ = cause
    return failure
