import threading
from contextlib import closing

import numpy as np
import pytest

from nnsched import ModelBuilder
from nnsched.core.errors import BadStateError, CancelledError, DeadlineError
from nnsched.core.policy import Priority
from nnsched.kernels.cpu.workers import Job, Workers
from tests.kernels.guarded import table_of
from tests.kernels.test_control import inputs, model_with

FOREVER = 2**31 - 1


@pytest.fixture(scope="module")
def table():
    return table_of(model_with(lambda b, x, y, n: (y, x)), threads=1)


@pytest.fixture
def workers():
    with closing(Workers(1)) as workers:
        yield workers


def submit(workers, table, rounds, **options):
    outputs = [np.full(type_.extents, -1, type_.dtype) for type_ in table.outputs]
    workers.submit(job := Job(table, [*inputs(rounds), *outputs], loop_timeout=60, **options))
    return job


def rounds_done(job):
    job.done.wait_sync(30)
    return job.arguments[2].item()


def test_more_jobs_than_slots_each_get_their_own_result(workers, table):
    jobs = [submit(workers, table, rounds) for rounds in range(100)]
    assert [rounds_done(job) for job in jobs] == list(range(100))


def test_urgent_work_passes_a_job_that_never_ends(workers, table):
    endless = [submit(workers, table, FOREVER, priority=Priority.LOW) for _ in range(20)]
    assert rounds_done(submit(workers, table, 3)) == 3
    assert not any(job.done.done() for job in endless)


@pytest.mark.parametrize("position", [1, 19], ids=["under way", "waiting"])
def test_a_job_behind_an_endless_one_can_be_stopped_or_promoted(workers, table, position):
    def behind(rounds):
        return [submit(workers, table, FOREVER if at < position else rounds) for at in range(position + 2)][
            -2:
        ]

    stopped, promoted = behind(5)
    workers.stop(stopped, CancelledError("no longer wanted"))
    with pytest.raises(CancelledError, match="no longer wanted"):
        stopped.done.wait_sync(30)
    assert (stopped.arguments[3] == -1).all()
    workers.promote(promoted, Priority.HIGH)
    assert rounds_done(promoted) == 5


def test_a_missed_deadline_computes_nothing(workers, table):
    late = submit(workers, table, 3, deadline=0.0)
    with pytest.raises(DeadlineError):
        late.done.wait_sync(30)
    assert late.arguments[2].item() == -1


def test_closing_ends_all_jobs_and_threads(table):
    before, workers = threading.active_count(), Workers(1)
    jobs = [submit(workers, table, FOREVER) for _ in range(9)]
    workers.close()
    jobs.append(submit(workers, table, 1))
    assert all(isinstance(job.done.error, BadStateError) for job in jobs)
    assert threading.active_count() == before


def test_the_calling_thread_gives_up_a_long_loop(workers, table):
    assert workers.run_here(table, inputs(FOREVER)) is None


def test_the_calling_thread_keeps_its_floating_point_mode(workers):
    b = ModelBuilder()
    assert workers.run_here(table_of(b.build(b.neg(b.input("x", (1,))))), [np.float32([2])]) == [-2]
    assert np.float32(1e-38) / np.float32(100) > 0
