import sys
import threading

import pytest

from nnsched import BadStateError, DeadlineError, Error, Fence, Priority
from nnsched.devices.blocking import WorkQueue
from nnsched.devices.interface import Request
from tests.fakes import PATIENCE


class Busy:
    """A queue whose one thread is occupied until `finish`."""

    def __init__(self):
        self.queue, self.order, self.go, entered = WorkQueue("test"), [], threading.Event(), Fence()
        self.queue.open()
        self.first = Request((), ())
        self.fences = [
            self.queue.submit(lambda _: (entered.signal(), self.go.wait(PATIENCE)), self.first, ())
        ]
        entered.wait_sync(PATIENCE)

    def submit(self, label, wait_for=(), **options):
        request = Request((), (), **options)
        self.fences.append(self.queue.submit(lambda _: self.order.append(label), request, wait_for))
        return request

    def finish(self):
        self.go.set()
        last = Request((), (), priority=Priority.LOW)
        self.queue.submit(lambda _: None, last, ()).wait_sync(PATIENCE)
        return self.order


@pytest.fixture
def busy():
    yield (busy := Busy())
    busy.go.set()
    busy.queue.close()


def test_order_is_by_priority_then_deadline_then_arrival(busy):
    busy.submit("low", priority=Priority.LOW)
    busy.submit("first")
    busy.submit("second")
    busy.submit("due later", deadline=2e18)
    busy.submit("due sooner", deadline=1e18)
    busy.submit("high", priority=Priority.HIGH)
    assert busy.finish() == ["high", "due sooner", "due later", "first", "second", "low"]


def test_a_promoted_request_moves_up_and_runs_once(busy):
    busy.submit("medium")
    busy.submit("promoted", priority=Priority.LOW).promote(Priority.HIGH)
    assert busy.finish() == ["promoted", "medium"]


def test_queued_work_that_is_stopped_ends_at_once_and_running_work_does_not(busy):
    busy.submit("stopped").stop.fail(reason := Error("unwanted"))
    busy.first.stop.fail(reason)
    assert (busy.fences[0].done(), busy.fences[1].error) == (False, reason)
    assert busy.finish() == []


def test_work_that_missed_its_deadline_is_not_computed(busy):
    busy.submit("late", deadline=0.0)
    assert busy.finish() == []
    assert isinstance(busy.fences[1].error, DeadlineError)


def test_work_waits_for_its_fences_without_holding_up_the_rest(busy):
    ready, broken = Fence(), Fence()
    busy.submit("fenced", [ready])
    busy.submit("doomed", [ready, broken])
    busy.submit("free")
    assert busy.finish() == ["free"]
    broken.fail(error := Error("broken"))
    ready.signal()
    assert busy.finish() == ["free", "fenced"]
    assert busy.fences[2].error is error


def test_work_that_tries_to_exit_fails_and_the_thread_serves_on(busy):
    exiting = busy.queue.submit(lambda _: sys.exit(3), Request((), ()), ())
    busy.submit("next")
    assert busy.finish() == ["next"]
    assert str(exiting.error) == "SystemExit: 3"


def test_the_last_user_to_close_ends_the_thread(busy):
    busy.queue.open()
    busy.queue.close()
    busy.submit("served")
    assert busy.finish() == ["served"]
    busy.queue.close()
    assert "nnsched test" not in [thread.name for thread in threading.enumerate()]
    busy.submit("refused")
    assert isinstance(busy.fences[-1].error, BadStateError)
    busy.queue.open()
