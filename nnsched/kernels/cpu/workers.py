"""The threads that run tables, and the Python side of their scheduler."""

import ctypes
import heapq
import itertools
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnsched.core.errors import BadStateError, CancelledError, DeadlineError, Error, as_error
from nnsched.core.fence import Fence
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, Priority
from nnsched.graph.types import Array
from nnsched.kernels.cpu import pages
from nnsched.kernels.cpu.native import scheduler
from nnsched.kernels.cpu.native.scheduler import JOB_WORDS, POOL_WORDS, Shift
from nnsched.kernels.cpu.table import Frame, Table

_SIGNATURE = (ctypes.c_int64,) * 4
_JOB_FIELDS = struct.Struct("=8q")
"""From STATUS to SCRATCH_BYTES."""
_NO_DEADLINE = 1 << 60
_SOLO_PATIENCE_NS = 1_000_000
"""Nobody can predict a loop, so one that lasts this long on the caller's thread is given up."""


class _Pool:
    """The scheduler's memory: a header, then a slot for each job that may be under way."""

    def __init__(self, slots: int) -> None:
        self._memory = pages.allocate(8 * (POOL_WORDS + slots * JOB_WORDS))
        self.words = self._memory.data.cast("q")
        self.address = pages.address_of(self._memory)
        self.serve: Callable[[int, int, int], int] = ctypes.CFUNCTYPE(*_SIGNATURE)(
            scheduler.serve.address(Shift)
        )
        self._records: list[Array] = []

    def job(self, slot: int) -> int:
        """The index of its first word."""
        return POOL_WORDS + slot * JOB_WORDS

    def shift(self, worker: int, slot: int | None) -> int:
        """The address of a `Shift`, which lasts as long as the pool."""
        job = 0 if slot is None else self.address + 8 * self.job(slot)
        self._records.append(np.array(Shift(self.address, worker, job), np.int64))
        return pages.address_of(self._records[-1])

    def fill(self, slot: int, frame: Frame, rank: int, deadline: int) -> None:
        _JOB_FIELDS.pack_into(
            self.words, 8 * (self.job(slot) + scheduler.STATUS), 0, rank, deadline, *frame.job_fields
        )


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
        slots = self._per_priority * len(Priority)
        self._pool = pool = _Pool(slots)
        # Launching is quick, and giving up the GIL for it could cost milliseconds.
        self._launch = ctypes.PYFUNCTYPE(*_SIGNATURE)(scheduler.launch.address(Shift))
        self._launches = [pool.shift(0, slot) for slot in range(slots)]
        self._lock = threading.Lock()
        self._free = list(range(slots))
        self._running: dict[int, Job] = {}
        self._admitted = dict.fromkeys(Priority, 0)
        self._waiting: dict[Priority, list[tuple[int, int, Job]]] = {priority: [] for priority in Priority}
        self._arrivals = itertools.count()
        self._is_closed = False
        self._semaphore = ctypes.c_void_p(pool.address + 8 * scheduler.SEMAPHORE)
        self._libc: Any = ctypes.CDLL(None)
        self._libc.sem_init(self._semaphore, 0, 0)
        self._threads = [
            threading.Thread(
                target=self._serve, args=[pool.shift(number, None)], name="nnsched cpu", daemon=True
            )
            for number in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    @staticmethod
    def compile() -> None:
        """Does the slow part of starting in advance."""
        for kernel in (scheduler.serve, scheduler.launch):
            kernel.address(Shift)

    @property
    def is_idle(self) -> bool:
        return not self._running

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
                self._pool.words[self._pool.job(job.slot) + scheduler.RANK] = _rank(job)
        _settle(failed)

    def stop(self, job: Job, reason: Error | None) -> None:
        """Ends the job at once if it is waiting, and otherwise after the kernel calls under way."""
        with self._lock:
            job.stopped_by = reason = reason or CancelledError("the run was cancelled")
            if job.slot is not None:
                if self._running.get(job.slot) is job:
                    self._pool.words[self._pool.job(job.slot) + scheduler.STATUS] = scheduler.STOPPED
                    self._pool.words[self._pool.job(job.slot) + scheduler.RANK] = (
                        0  # Nothing may delay its end.
                    )
                return
        job.done.settle(reason)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            jobs = [*(job for queue in self._waiting.values() for *_, job in queue), *self._running.values()]
        for job in jobs:
            self.stop(job, BadStateError("the CPU device was closed"))
        self._pool.words[scheduler.CLOSING] = 1
        for _ in self._threads:
            self._libc.sem_post(self._semaphore)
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
            self._pool.fill(slot, frame, _rank(job), 0 if job.deadline is None else job.due)
            self._pool.words[scheduler.JOBS_IN_USE] = max(self._running) + 1
            self._launch(self._launches[slot], 0, 0)
        return failed

    def _serve(self, shift: int) -> None:
        while ended := self._pool.serve(shift, 0, 0):
            self._retire((ended - self._pool.address) // 8)

    def _retire(self, word: int) -> None:
        slot, status = (word - POOL_WORDS) // JOB_WORDS, self._pool.words[word + scheduler.STATUS]
        with self._lock:
            job = self._running.pop(slot)
            assert job.frame
            job.table.give_back(job.frame)
            heapq.heappush(self._free, slot)
            self._admitted[job.admitted_as] -= 1
            failed = self._admit(job.admitted_as)
        _settle(failed)
        stopped = status == scheduler.STOPPED
        job.done.settle(job.stopped_by if stopped else _failure(job.table, status, job.loop_timeout))


def _settle(failed: Sequence[tuple[Job, Error]]) -> None:
    for job, error in failed:
        job.done.settle(error)


def _rank(job: Job) -> int:
    return (Priority.HIGH - job.priority) // 10 << 61 | job.due


def _nanoseconds(deadline: float) -> int:
    return int(min(max(deadline * 1e9, 1), _NO_DEADLINE // 2))


def _failure(table: Table, status: int, loop_timeout: float) -> Error | None:
    if status == scheduler.LATE:
        return DeadlineError("the run missed its deadline")
    return table.failures[status](loop_timeout) if status else None


class Solo:
    """Runs one small table on the calling thread, through buffers of its own. Not for two threads at once."""

    def __init__(self, table: Table) -> None:
        self.table, self._frame, self._pool = table, Frame(table), _Pool(1)
        self._inputs = [np.empty(type_.extents, type_.dtype) for type_ in table.inputs]
        self._outputs = [np.empty(type_.extents, type_.dtype) for type_ in table.outputs]
        self._frame.bind([*self._inputs, *self._outputs], DEFAULT_LOOP_TIMEOUT)
        self._pool.fill(0, self._frame, 0, 0)
        self._pool.words[scheduler.JOBS_IN_USE] = 1
        self._shift = self._pool.shift(0, 0)
        self._turns_to_skip = 0

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """The results, or None if the run failed or was given up as too long."""
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return None
        words = self._pool.words
        for buffer, array in zip(self._inputs, inputs, strict=True):
            buffer[...] = array  # For small arrays, quicker than finding their addresses.
        words[POOL_WORDS + scheduler.STATUS] = 0
        words[POOL_WORDS + scheduler.DEADLINE] = time.monotonic_ns() + _SOLO_PATIENCE_NS
        self._pool.serve(self._shift, 0, 0)
        if words[POOL_WORDS + scheduler.STATUS]:
            self._turns_to_skip = 20  # Not for good: the thread may only have lost its core for a moment.
            return None
        return [output.copy() for output in self._outputs]
