"""Bounds how many runs of a net are in flight, and knows when the last has ended."""

import heapq
import itertools
import threading

from nnsched.core.errors import BadStateError, Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.runtime.run import Run


class Admission:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._admitted: set[Run] = set()
        self._waiting: dict[int, tuple[Run, Fence]] = {}
        self._order: list[tuple[int, int]] = []
        self._arrivals = itertools.count()
        self.closed = False
        self.drained = Fence()

    def enter(self, run: Run, *, may_wait: bool) -> Fence | None:
        """None if the run may begin at once, or else a fence that signals when its turn has come."""
        turn, ticket = None, next(self._arrivals)
        with self._lock:
            self.require_open()
            if len(self._admitted) < self._limit:
                self._admitted.add(run)
            elif may_wait:
                self._waiting[ticket] = run, (turn := Fence())
                if len(self._order) > 2 * len(self._waiting):
                    self._order = sorted(entry for entry in self._order if entry[1] in self._waiting)
                heapq.heappush(self._order, (-run.priority, ticket))
            elif not self._waiting and self._limit > sum(not each.fence.done() for each in self._admitted):
                self._admitted.add(run)  # One that has ended is on its way out.
            else:
                message = f"the queue is full with {self._limit} runs; await some, or use run(), which waits"
                raise Error(message, ResultCode.RESOURCE_EXHAUSTED_TRANSIENT)
        run.fence.add_callback(lambda _: self._leave(run, ticket))
        return turn

    def require_open(self) -> None:
        if self.closed:
            raise BadStateError("the model is closed; compile it again in an open runtime")

    def _leave(self, run: Run, ticket: int) -> None:
        turn = None
        with self._lock:
            self._admitted.discard(run)
            self._waiting.pop(ticket, None)
            while turn is None and self._order and len(self._admitted) < self._limit:
                if entry := self._waiting.pop(heapq.heappop(self._order)[1], None):
                    successor, turn = entry
                    self._admitted.add(successor)
            drained = self.closed and not self._admitted
        if turn is not None:
            turn.signal()
        if drained:
            self.drained.settle(None)

    def close(self) -> list[Run]:
        """Refuses new runs, and returns those that have not ended."""
        with self._lock:
            self.closed = True
            runs = [*(run for run, _ in self._waiting.values()), *self._admitted]
        if not runs:
            self.drained.settle(None)
        return runs
