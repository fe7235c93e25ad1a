import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from nnsched import Fence, ModelBuilder
from nnsched.core.errors import BadStateError, CancelledError, DeadlineError
from nnsched.core.policy import Priority
from nnsched.kernels.cpu.pool.job import Job
from nnsched.kernels.cpu.pool.workers import Workers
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
    outputs = [np.full(shape, -1, dtype) for shape, dtype in table.forms[table.input_count :]]
    workers.submit(job := Job(table, [*inputs(rounds), *outputs], loop_timeout=60, **options))
    return job


def rounds_done(job):
    job.wait_sync(30)
    return job.arguments[2].item()


def test_more_jobs_than_slots_each_get_their_own_result(workers, table):
    jobs = [submit(workers, table, rounds) for rounds in range(100)]
    assert [rounds_done(job) for job in jobs] == list(range(100))


def test_urgent_work_passes_a_job_that_never_ends(workers, table):
    endless = [submit(workers, table, FOREVER, priority=Priority.LOW) for _ in range(20)]
    assert rounds_done(submit(workers, table, 3)) == 3
    assert not any(job.done() for job in endless)


@pytest.mark.parametrize("position", [1, 19], ids=["under way", "waiting"])
def test_a_job_behind_an_endless_one_can_be_stopped_or_promoted(workers, table, position):
    def behind(rounds):
        return [submit(workers, table, FOREVER if at < position else rounds) for at in range(position + 2)][
            -2:
        ]

    stopped, promoted = behind(5)
    workers.stop(stopped, CancelledError("no longer wanted"))
    with pytest.raises(CancelledError, match="no longer wanted"):
        stopped.wait_sync(30)
    assert position == 1 or stopped.started is None  # One under way gets a task now and then.
    workers.promote(promoted, Priority.HIGH)
    assert rounds_done(promoted) == 5


def test_low_priority_work_ends_beside_urgent_work_that_never_does(workers, table):
    endless = submit(workers, table, FOREVER, priority=Priority.HIGH)
    assert rounds_done(submit(workers, table, 2, priority=Priority.LOW)) == 2
    assert not endless.done()


def follower(workers, table, earlier, wait_for):
    """Does as many rounds as the earlier job reports."""
    outputs = [np.full(shape, -1, dtype) for shape, dtype in table.forms[table.input_count :]]
    workers.submit(
        job := Job(table, [earlier.arguments[2], inputs(0)[1], *outputs], loop_timeout=60), wait_for
    )
    return job


def test_a_chain_longer_than_the_slots_runs_in_order(workers, table):
    go, jobs = Fence(), [submit(workers, table, 7)]
    for _ in range(200):
        jobs.append(follower(workers, table, jobs[-1], [go, *jobs[-6:]]))
    assert jobs[1].arguments[2].item() == -1
    go.signal()
    assert {rounds_done(job) for job in jobs} == {7}


def test_a_failure_reaches_the_end_of_a_chain_which_computes_nothing(workers, table):
    jobs = [submit(workers, table, FOREVER)]
    for _ in range(100):
        jobs.append(follower(workers, table, jobs[-1], jobs[-1:]))
    workers.stop(jobs[50], CancelledError("the middle"))
    assert str(jobs[-1].error) == "the middle"
    assert not jobs[49].done()
    workers.stop(jobs[3], CancelledError("near the start"))
    assert str(jobs[49].error) == "near the start"
    workers.stop(jobs[0], CancelledError("the start"))
    with pytest.raises(CancelledError, match="the start"):
        jobs[2].wait_sync(30)
    assert all(job.arguments[2].item() == -1 for job in jobs[1:])
    assert rounds_done(submit(workers, table, 3)) == 3


def test_a_job_is_reported_only_after_its_fence_whatever_that_follows(workers, table):
    first, fence = submit(workers, table, 4), Fence()
    fence.follows = [first]
    second = follower(workers, table, first, [fence])
    rounds_done(submit(workers, table, 1000, priority=Priority.LOW))
    assert not second.done()
    fence.fail(CancelledError("too late"))
    with pytest.raises(CancelledError, match="too late"):
        second.wait_sync(30)


def test_a_job_runs_again_if_what_it_followed_was_made_elsewhere(workers, table):
    first, fence = submit(workers, table, FOREVER), Fence()
    fence.follows = [first]
    second = follower(workers, table, first, [fence])
    workers.stop(first, CancelledError("broken"))
    with pytest.raises(CancelledError):
        first.wait_sync(30)
    first.arguments[2][...] = 9
    fence.signal()
    assert rounds_done(second) == 9


def test_a_missed_deadline_computes_nothing(workers, table):
    late = submit(workers, table, 3, deadline=0.0)
    with pytest.raises(DeadlineError):
        late.wait_sync(30)
    assert late.arguments[2].item() == -1


def test_closing_ends_all_jobs_and_threads(table):
    before, workers = threading.active_count(), Workers(1)
    jobs = [submit(workers, table, FOREVER) for _ in range(9)]
    workers.close()
    jobs.append(submit(workers, table, 1))
    assert all(isinstance(job.error, BadStateError) for job in jobs)
    assert threading.active_count() == before


def test_the_calling_thread_gives_up_a_long_loop(workers, table):
    assert workers.run_here(table, inputs(FOREVER)) is None


def test_the_calling_thread_keeps_its_floating_point_mode(workers):
    b = ModelBuilder()
    assert workers.run_here(table_of(b.build(b.neg(b.input("x", (1,))))), [np.float32([2])]) == [-2]
    assert np.float32(1e-38) / np.float32(100) > 0


def assist(workers, table, rounds, **options):
    outputs = [np.full(shape, -1, dtype) for shape, dtype in table.forms[table.input_count :]]
    job = Job(table, [*inputs(rounds), *outputs], loop_timeout=60, **options)
    job.add_callback(lambda _: setattr(job, "reported_on", threading.current_thread()))
    workers.submit_and_assist(job)
    return job


def test_a_caller_that_assists_reports_its_own_job(workers, table):
    jobs = [assist(workers, table, rounds) for rounds in range(20)]
    assert [rounds_done(job) for job in jobs] == list(range(20))
    # One that loses its core for long leaves its job to a worker.
    assert any(job.reported_on is threading.current_thread() for job in jobs)
    assert np.float32(1e-38) / np.float32(100) > 0


def test_a_caller_leaves_a_long_job_to_the_workers(workers, table):
    endless = assist(workers, table, FOREVER, priority=Priority.LOW)
    assert rounds_done(assist(workers, table, 3)) == 3
    workers.stop(endless, CancelledError("no longer wanted"))
    with pytest.raises(CancelledError, match="no longer wanted"):
        endless.wait_sync(30)


@pytest.mark.parametrize("threads", [1, 3])
def test_callers_on_many_threads_each_get_their_own_result(threads):
    table = table_of(model_with(lambda b, x, y, n: (y, x)), threads=threads)
    with closing(Workers(threads)) as workers, ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda rounds: rounds_done(assist(workers, table, rounds)), range(400))
        assert list(results) == list(range(400))


def test_closing_ends_a_job_whose_caller_assists(table):
    for _ in range(20):
        with ThreadPoolExecutor(1) as caller:
            with closing(Workers(1)) as workers:
                launched = caller.submit(assist, workers, table, FOREVER)
            with pytest.raises(BadStateError, match="closed"):
                launched.result().wait_sync(30)
