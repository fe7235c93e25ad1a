"""The native scheduler's memory, as Python sees it."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial

import numpy as np

from nnsched.kernels.cpu.native import scheduler
from nnsched.kernels.cpu.native.scheduler import GUEST, JOB_WORDS, POOL_WORDS, WORKER_WORDS, Shift
from nnsched.kernels.cpu.table import Frame
from nnsched.memory import pages

GUEST_SLOT = 0

_ENTRY = ctypes.c_int64, ctypes.c_int64
"""A result and a record. These two kernels use no buffers."""
_JOB_FIELDS = struct.Struct("=8q")
"""From STATUS to SCRATCH_BYTES."""
_libc = ctypes.CDLL(None)


def compile_scheduler() -> tuple[int, int]:
    return scheduler.serve.address(Shift), scheduler.launch.address(Shift)


class Board:
    """A slot for each job that may be under way, and a semaphore for each worker."""

    def __init__(self, slots: int, workers: int) -> None:
        first_worker = _job(slots)
        self._memory = pages.allocate(8 * (first_worker + workers * WORKER_WORDS))
        self._words, self._address = self._memory.data.cast("q"), pages.address_of(self._memory)
        self._words[scheduler.WORKERS] = self._address + 8 * first_worker
        self._words[scheduler.WORKER_COUNT] = workers
        self.use_slots(GUEST_SLOT + 1)
        self._semaphores = [
            ctypes.c_void_p(self._address + 8 * (first_worker + number * WORKER_WORDS + scheduler.SEMAPHORE))
            for number in range(workers)
        ]
        for semaphore in self._semaphores:
            _libc.sem_init(semaphore, 0, 0)
        self._shifts = np.array(
            [Shift(self._address, number) for number in range(GUEST, max(slots, workers))]
        )
        self._first_shift = pages.address_of(self._shifts[-GUEST:])
        serve, launch = compile_scheduler()
        self._serve = ctypes.CFUNCTYPE(*_ENTRY)(serve)
        self._launch = ctypes.PYFUNCTYPE(*_ENTRY)(launch)  # Giving up the GIL could cost milliseconds.
        self.serve_as_guest: Callable[[], object] = partial(self._serve, self._shift(GUEST))

    def _shift(self, number: int) -> int:
        return self._first_shift + number * self._shifts.strides[0]

    def use_slots(self, count: int) -> None:
        self._words[scheduler.JOBS_IN_USE] = count

    def fill(self, slot: int, frame: Frame, rank: int, deadline: int) -> None:
        """The lowest rank goes first. The deadline is in nanoseconds, or 0."""
        _JOB_FIELDS.pack_into(
            self._words, 8 * (_job(slot) + scheduler.STATUS), 0, rank, deadline, *frame.job_fields
        )

    def launch(self, slot: int) -> None:
        self._launch(self._shift(slot))

    def serve(self, worker: int) -> int | None:
        """Works until this thread ends a job, and gives its slot; or None once the board is closed."""
        job: int = self._serve(self._shift(worker))
        return ((job - self._address) // 8 - POOL_WORDS) // JOB_WORDS if job else None

    def status(self, slot: int) -> int:
        return self._words[_job(slot) + scheduler.STATUS]

    def rerank(self, slot: int, rank: int) -> None:
        self._words[_job(slot) + scheduler.RANK] = rank

    def stop(self, slot: int) -> None:
        self._words[_job(slot) + scheduler.STATUS] = scheduler.STOPPED
        self.rerank(slot, 0)  # Nothing may delay its end.

    def close(self) -> None:
        """Workers leave when there is no task left to take."""
        self._words[scheduler.CLOSING] = 1
        for semaphore in self._semaphores:
            _libc.sem_post(semaphore)


def _job(slot: int) -> int:
    return POOL_WORDS + slot * JOB_WORDS
