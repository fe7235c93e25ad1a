"""The threads that run tables, and the queue in front of them."""

import heapq
import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnsched.core.errors import BadStateError, CancelledError, DeadlineError, Error, as_error
from nnsched.core.fence import Fence
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, Priority
from nnsched.graph.types import Array
from nnsched.kernels.cpu.board import GUEST_SLOT, Board
from nnsched.kernels.cpu.native.scheduler import LATE, STOPPED
from nnsched.kernels.cpu.table import Frame, Table

_NO_DEADLINE = 1 << 60
_GUEST_PATIENCE_NS = 1_000_000
"""Nobody can predict a loop, so one that lasts this long on the caller's thread is given up."""
_GUEST_TURNS_LOST = 20
"""Not for good, since the thread may only have lost its core for a moment."""


@dataclass(eq=False, slots=True)
class Job:
    """One run of a table. `arguments` are its inputs, then its outputs."""

    table: Table
    arguments: Sequence[Array]
    priority: Priority = Priority.MEDIUM
    deadline: float | None = None
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    done: Fence = field(default_factory=Fence)
    due: int = 0
    """Orders jobs of one priority: by deadline, and without one by arrival."""
    admitted_as: Priority = Priority.MEDIUM
    slot: int | None = None
    frame: Frame | None = None
    stopped_by: Error | None = None


class Workers:
    """Only a few jobs of each priority are under way at once; the others wait here, without an arena."""

    def __init__(self, threads: int) -> None:
        self._per_priority = max(4, 2 * threads)
        slots = GUEST_SLOT + 1 + self._per_priority * len(Priority)
        self._board = Board(slots, threads)
        self._lock, self._guest_lock = threading.Lock(), threading.Lock()
        self._free = list(range(GUEST_SLOT + 1, slots))
        self._running: dict[int, Job] = {}
        self._admitted = dict.fromkeys(Priority, 0)
        self._waiting: dict[Priority, list[tuple[int, int, Job]]] = {priority: [] for priority in Priority}
        self._arrivals = itertools.count()
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=[number], name="nnsched cpu", daemon=True)
            for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def run_here(self, table: Table, inputs: Sequence[Array]) -> list[Array] | None:
        """Runs a small table at once, with the calling thread in one worker's place.

        Gives None if the pool is busy, or if the run fails or takes too long. It is then to be submitted.
        """
        if self._running or not self._guest_lock.acquire(blocking=False):
            return None
        try:
            frame = table.buffered_frame
            if frame.turns_to_skip:
                frame.turns_to_skip -= 1
                return None
            frame.copy_in(inputs)
            self._board.fill(
                GUEST_SLOT, frame, 0, table.has_loops and time.monotonic_ns() + _GUEST_PATIENCE_NS
            )
            self._board.serve_as_guest()
            if self._board.status(GUEST_SLOT):
                frame.turns_to_skip = _GUEST_TURNS_LOST
                return None
            return frame.copy_out()
        finally:
            self._guest_lock.release()

    def submit(self, job: Job) -> None:
        with self._lock:
            if not self._is_closed:
                job.due = (
                    _NO_DEADLINE + next(self._arrivals)
                    if job.deadline is None
                    else _nanoseconds(job.deadline)
                )
                failed = self._enqueue(job)
            else:
                failed = [(job, BadStateError("the CPU device is closed"))]
        _settle(failed)

    def promote(self, job: Job, priority: Priority) -> None:
        with self._lock:
            job.priority, failed = priority, []
            if job.slot is None and job.due:
                failed = self._enqueue(job)  # Its older entry will be skipped.
            elif job.slot is not None and self._running.get(job.slot) is job and not job.stopped_by:
                self._board.rerank(job.slot, _rank(job))
        _settle(failed)

    def stop(self, job: Job, reason: Error | None) -> None:
        """Ends the job at once if it is waiting, and otherwise after the kernel calls under way."""
        with self._lock:
            job.stopped_by = reason = reason or CancelledError("the run was cancelled")
            if job.slot is not None:
                if self._running.get(job.slot) is job:
                    self._board.stop(job.slot)
                return
        job.done.settle(reason)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            jobs = [*(job for queue in self._waiting.values() for *_, job in queue), *self._running.values()]
        for job in jobs:
            self.stop(job, BadStateError("the CPU device was closed"))
        self._board.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _enqueue(self, job: Job) -> list[tuple[Job, Error]]:
        heapq.heappush(self._waiting[job.priority], (job.due, next(self._arrivals), job))
        return self._admit(job.priority)

    def _admit(self, priority: Priority) -> list[tuple[Job, Error]]:
        """Starts waiting jobs while there is room, and gives those that could not start."""
        waiting, failed = self._waiting[priority], []
        while waiting and self._admitted[priority] < self._per_priority:
            job = heapq.heappop(waiting)[-1]
            if job.stopped_by or job.slot is not None:
                continue
            try:
                job.frame = frame = job.table.take_frame()
            except (MemoryError, OSError) as failure:
                failed.append((job, as_error(MemoryError(f"no room for the run's arena: {failure}"))))
                continue
            job.slot = slot = heapq.heappop(self._free)  # The lowest, so that threads have few to look at.
            self._running[slot], job.admitted_as = job, priority
            self._admitted[priority] += 1
            frame.bind(job.arguments, job.loop_timeout)
            self._board.fill(slot, frame, _rank(job), 0 if job.deadline is None else job.due)
            self._board.use_slots(max(self._running) + 1)
            self._board.launch(slot)
        return failed

    def _serve(self, worker: int) -> None:
        while (slot := self._board.serve(worker)) is not None:
            self._retire(slot)

    def _retire(self, slot: int) -> None:
        status = self._board.status(slot)
        with self._lock:
            job = self._running.pop(slot)
            assert job.frame
            job.table.give_back(job.frame)
            heapq.heappush(self._free, slot)
            self._admitted[job.admitted_as] -= 1
            failed = self._admit(job.admitted_as)
        _settle(failed)
        stopped = status == STOPPED
        job.done.settle(job.stopped_by if stopped else _failure(job.table, status, job.loop_timeout))


def _settle(failed: Sequence[tuple[Job, Error]]) -> None:
    for job, error in failed:
        job.done.settle(error)


def _rank(job: Job) -> int:
    return (Priority.HIGH - job.priority) // 10 << 61 | job.due


def _nanoseconds(deadline: float) -> int:
    return int(min(max(deadline * 1e9, 1), _NO_DEADLINE // 2))


def _failure(table: Table, status: int, loop_timeout: float) -> Error | None:
    if status == LATE:
        return DeadlineError("the run missed its deadline")
    return table.failures[status](loop_timeout) if status else None
