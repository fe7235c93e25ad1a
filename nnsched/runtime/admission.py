"""Bounds how many runs of a net are in flight, counts how they end, and knows when the last has."""

import threading
import time

from nnsched.core.backlog import Backlog
from nnsched.core.errors import BadStateError, Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.core.policy import Priority
from nnsched.runtime.run import Run
from nnsched.runtime.statistics import ModelStatistics, Tally


class _Quota:
    """Each priority has its own, so that none can keep another out."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.waiting = Backlog[Run]()


class Admission:
    def __init__(self, limit: int, tally: Tally) -> None:
        self._limit, self._tally = limit, tally
        self._lock = threading.Lock()
        self._quotas = {priority: _Quota(limit) for priority in Priority}
        self._runs: dict[Fence, tuple[Run, _Quota | None]] = {}
        self._turns: dict[Run, Fence] = {}
        """Of the runs that wait."""
        self.refusal: str | None = None
        """Why no more runs may enter."""
        self.drained = Fence()

    def enter(self, run: Run, *, may_wait: bool) -> Fence | None:
        """None if the run may begin at once, or else a fence that signals when its turn has come."""
        turn, quota = None, self._quotas[run.priority]
        if not may_wait and not quota.room:
            self._catch_up()
        with self._lock:
            if self.refusal:
                raise BadStateError(self.refusal)
            if quota.room:
                quota.room -= 1
            elif may_wait:
                turn = self._turns[run] = Fence()
                quota.waiting.add(run, run.priority, run.deadline)
            else:
                message = f"the queue is full with {self._limit} runs; await some, or use run(), which waits"
                raise Error(message, ResultCode.RESOURCE_EXHAUSTED_TRANSIENT)
            self._runs[run.fence] = run, quota
        run.fence.add_callback(self._leave)
        return turn

    def escort(self, run: Run) -> None:
        """Keeps the net from being freed under a run of the runtime's own, which counts for nothing else."""
        with self._lock:
            self._runs[run.fence] = run, None
        run.fence.add_callback(self._leave)

    def require_open(self) -> None:
        if self.refusal:
            raise BadStateError(self.refusal)

    def _leave(self, fence: Fence) -> None:
        turn = None
        with self._lock:
            run, quota = self._runs.pop(fence, (None, None))
            if run and quota:
                self._tally.count(run.error, time.monotonic() - run.called)
                self._tally.fallbacks += len(run.fallbacks)
                if not self._turns or not quota.waiting:
                    quota.room += 1
                elif self._turns.pop(run, None):
                    quota.waiting.discard(run)
                else:
                    turn = self._turns.pop(quota.waiting.pop(time.monotonic()))
            drained = self.refusal and not self._runs
        if turn is not None:
            turn.signal()
        if drained:
            self.drained.settle(None)

    def _catch_up(self) -> None:
        """A caller can see that a run has ended before its fence has called back."""
        for fence in filter(Fence.done, self._runs.copy()):
            self._leave(fence)

    def statistics(self) -> ModelStatistics:
        self._catch_up()
        with self._lock:
            in_flight = sum(self._limit - quota.room for quota in self._quotas.values())
            return self._tally.snapshot(in_flight, len(self._turns))

    def close(self) -> list[Run]:
        """Refuses new runs, and returns those that have not ended, the latest first."""
        with self._lock:
            self.refusal = self.refusal or "the model is closed; compile it again in an open runtime"
            runs = [run for run, _ in reversed(self._runs.values())]
        if not runs:
            self.drained.settle(None)
        return runs

    def orphan(self, error: Error) -> None:
        """In the child of a fork: fails every run, now and from now on."""
        self._lock, self.refusal = threading.Lock(), str(error)
        self.drained.orphan(None)
        for run, _ in self._runs.values():
            run.orphan(error)
