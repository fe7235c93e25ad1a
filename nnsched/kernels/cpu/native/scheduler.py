"""The loop in which threads share the tasks of several runs, without Python.

A table is a list of commands. A command is a range of tasks that may run in any order, and a task is
a list of kernel calls. A job is one run of a table. No thread waits at the end of a command: the one
that finishes its last task offers the next command's, and the others take whatever is most urgent.
"""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.system import (
    call_kernel,
    flush_denormals,
    now,
    pause,
    restore_mode,
    sem_post,
    sem_wait,
    yield_core,
)
from nnsched.kernels.simd.access import (
    atomic_load,
    atomic_store,
    compare_and_swap,
    fetch_add,
    int8_at,
    int64_at,
    set_int64,
)
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import BUFFER_SHIFT, SCRATCH
from nnsched.kernels.simd.staging import subroutine

# A command, in words. After its tasks comes the next one, unless CONDITION names a byte that is zero.
FIRST_TASK, END_TASK, CONDITION, OTHERWISE, COMMAND_WORDS = range(5)
# A call, in words. The kernel's record follows.
FUNCTION, CALL_BYTES, CALL_HEADER = range(3)

# A job, in words. Those that threads fight over have a cache line each.
TICKET, UNFINISHED = 0, 8
"""The ticket holds both ends of the range of tasks that nobody has taken."""
CURSOR, STATUS, RANK, DEADLINE, COMMANDS, COMMAND_COUNT, TASKS, BASES, SCRATCH_BYTES = range(16, 25)
JOB_WORDS = 32
STOPPED, LATE = -1, -2
"""A status is 0, one of these, or the address of the call that failed."""

# A pool, in words. Its jobs follow.
SLEEPERS, JOBS_IN_USE, CLOSING, SEMAPHORE, POOL_WORDS = 0, 8, 9, 16, 32

_PATIENCE = 300_000
"""Nanoseconds for which an idle thread looks for work before it sleeps."""
_POLLS = 32
"""After so many it offers its core, in case the thread that it waits for is queued behind it."""


class Shift(NamedTuple):
    pool: int
    worker: int
    job: int


@subroutine
def _wake(pool: int, wanted: int) -> None:
    while wanted > 0:
        sleepers = atomic_load(pool + 8 * SLEEPERS)
        if sleepers == 0:
            break
        if compare_and_swap(pool + 8 * SLEEPERS, sleepers, sleepers - 1):
            sem_post(pool + 8 * SEMAPHORE)
            wanted -= 1


@subroutine
def _most_urgent(pool: int) -> int:
    """The job of the lowest rank that has a task to take, or 0."""
    best = 0
    for slot in range(atomic_load(pool + 8 * JOBS_IN_USE)):
        job = pool + 8 * (POOL_WORDS + slot * JOB_WORDS)
        ticket = atomic_load(job + 8 * TICKET)
        if ticket & 0xFFFFFFFF < ticket >> 32 and (best == 0 or int64_at(job, RANK) < int64_at(best, RANK)):
            best = job
    return best


@subroutine
def _claim(job: int, worker: int) -> int:
    """A task, or -1. Threads start from opposite ends, so each tends to find its last results in cache."""
    ticket = atomic_load(job + 8 * TICKET)
    front, back = ticket & 0xFFFFFFFF, ticket >> 32
    rest = ticket - (1 << 32) if worker & 1 else ticket + 1
    task = -1
    if front < back and compare_and_swap(job + 8 * TICKET, ticket, rest):
        task = back - 1 if worker & 1 else front
    return task


@subroutine
def _perform(job: int, task: int, worker: int) -> None:
    bases = int64_at(job, BASES)
    scratch = int64_at(bases, SCRATCH >> BUFFER_SHIFT) + worker * int64_at(job, SCRATCH_BYTES)
    call, end = int64_at(int64_at(job, TASKS), task), int64_at(int64_at(job, TASKS), task + 1)
    if int64_at(job, DEADLINE) and now() > int64_at(job, DEADLINE):
        compare_and_swap(job + 8 * STATUS, 0, LATE)
    while call < end and atomic_load(job + 8 * STATUS) == 0:
        if call_kernel(int64_at(call, FUNCTION), call + 8 * CALL_HEADER, bases, scratch):
            compare_and_swap(job + 8 * STATUS, 0, call)
        call += int64_at(call, CALL_BYTES)


@subroutine
def _offer(job: int, cursor: int) -> int:
    """Opens a command to all threads, and gives its number of tasks. Each command has at least one."""
    command = int64_at(job, COMMANDS) + 8 * COMMAND_WORDS * cursor
    first, end = int64_at(command, FIRST_TASK), int64_at(command, END_TASK)
    set_int64(job, CURSOR, cursor)
    set_int64(job, UNFINISHED, end - first)
    atomic_store(job + 8 * TICKET, end << 32 | first)
    return int(end - first)


@subroutine
def _following(job: int) -> int:
    cursor = int64_at(job, CURSOR)
    command = int64_at(job, COMMANDS) + 8 * COMMAND_WORDS * cursor
    condition = int64_at(command, CONDITION)
    base = int64_at(int64_at(job, BASES), condition >> BUFFER_SHIFT)
    jumps = condition != 0 and int8_at(base, condition & (SCRATCH - 1)) == 0
    return int(int64_at(command, OTHERWISE) if jumps else cursor + 1)


@Kernel
def launch() -> Callable[[Shift], None]:
    """Offers a job that has been filled in."""

    def run(p: Shift) -> None:
        _wake(p.pool, max(_offer(p.job, 0), 1))

    return run


@Kernel
def serve() -> Callable[[Shift], int]:
    """Works until this thread ends a job, which it returns, or until the pool closes.

    A `job` is launched first, for a caller who has a pool to itself.
    """

    def run(p: Shift) -> int:
        mode = flush_denormals()
        if p.job:
            _offer(p.job, 0)
        ended, polls, idle_since, announced = 0, 0, 0, False
        while ended == 0:
            job = _most_urgent(p.pool)
            if job:
                polls, announced = 0, False
                task = _claim(job, p.worker)
                if task < 0:
                    continue
                _perform(job, task, p.worker)
                if fetch_add(job + 8 * UNFINISHED, -1) == 1:
                    cursor = _following(job)
                    if cursor == int64_at(job, COMMAND_COUNT) or atomic_load(job + 8 * STATUS):
                        ended = job
                    else:
                        _wake(p.pool, _offer(job, cursor) - 1)
            elif atomic_load(p.pool + 8 * CLOSING):
                break
            elif announced:
                sem_wait(p.pool + 8 * SEMAPHORE)
                polls, announced = 0, False
            else:
                pause()
                polls += 1
                if polls == _POLLS:
                    idle_since = now()
                if polls % _POLLS == 0:
                    yield_core()
                    # It looks once more after this, so work offered in between cannot be missed.
                    announced = now() - idle_since > _PATIENCE
                    if announced:
                        fetch_add(p.pool + 8 * SLEEPERS, 1)
        restore_mode(mode)
        return ended

    return run
