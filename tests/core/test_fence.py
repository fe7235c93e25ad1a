import asyncio
import sys
import threading

import pytest
import trio

from nnsched import BadDataError, BadStateError, DeadlineError, Error, Fence
from nnsched.core.fence import all_of


def test_it_is_signalled_once():
    fence = Fence()
    assert not fence.done()
    fence.signal()
    assert fence.done()
    for again in (fence.signal, lambda: fence.fail(Error("late"))):
        with pytest.raises(BadStateError):
            again()
    assert fence.error is None


def test_a_foreign_failure_becomes_the_cause():
    fence, failure = Fence(), KeyError("camera")
    fence.fail(failure)
    with pytest.raises(Error, match="camera") as caught:
        fence.wait_sync()
    assert caught.value.__cause__ is failure


def test_failing_needs_an_exception():
    fence = Fence()
    with pytest.raises(Error, match="exception"):
        fence.fail("no frame")
    assert not fence.done()


def test_a_blocking_wait_times_out_and_leaves_the_fence_pending():
    fence = Fence()
    with pytest.raises(DeadlineError):
        fence.wait_sync(0)
    fence.signal()
    fence.wait_sync(0)
    fence.wait_sync(float("inf"))


@pytest.mark.parametrize("timeout", ["soon", float("nan")])
def test_a_blocking_wait_needs_a_number(timeout):
    with pytest.raises(BadDataError, match="number of seconds"):
        Fence().wait_sync(timeout)


def test_a_callback_that_raises_does_not_stop_the_others(caplog):
    fence, calls = Fence(), []
    fence.add_callback(lambda _: 1 / 0)
    fence.add_callback(calls.append)
    fence.signal()
    fence.add_callback(calls.append)
    assert calls == [fence, fence]
    assert "ZeroDivisionError" in caplog.text


def test_all_of_needs_every_success_but_only_one_failure():
    first, second, third = Fence(), Fence(), Fence()
    both, either = all_of([first, second, first]), all_of([second, third])
    first.signal()
    third.fail(error := Error("broken"))
    assert (both.done(), either.error) == (False, error)
    second.signal()
    assert both.done()
    assert all_of([]).done()


def test_a_failure_runs_down_a_chain_deeper_than_the_stack():
    first = last = Fence()
    for _ in range(5000):
        last = all_of([last])
    first.fail(error := Error("broken"))
    assert last.error is error


async def test_cancelling_one_awaiter_leaves_the_others():
    fence = Fence()
    cancelled, patient = asyncio.create_task(fence.wait()), asyncio.create_task(fence.wait())
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.to_thread(fence.signal)
    await patient
    assert cancelled.cancelled()


def test_another_thread_wakes_a_trio_task():
    async def main():
        threading.Thread(target=fence.fail, args=[Error("broken")]).start()
        await fence

    fence = Fence()
    with pytest.raises(Error, match="broken"):
        trio.run(main)


async def test_fences_that_signal_together_wake_the_loop_once(monkeypatch):
    loop, first, fences, trips = asyncio.get_running_loop(), Fence(), [Fence() for _ in range(5)], []
    tasks = [asyncio.create_task(fence.wait()) for fence in fences]
    await asyncio.sleep(0)
    first.add_callback(lambda _: [fence.signal() for fence in fences])
    monkeypatch.setattr(loop, "call_soon_threadsafe", lambda action: trips.append(loop.call_soon(action)))
    tasks.pop(1).cancel()
    first.signal()
    await asyncio.gather(*tasks)
    assert len(trips) == 1


def test_a_callback_is_removed_without_a_search_through_the_others():
    class Callback:
        def __call__(self, _):
            called.append(self)

        def __eq__(self, other):
            compared.append(other)
            return self is other

    fence, callbacks, called, compared = Fence(), [Callback() for _ in range(1000)], [], []
    for each in callbacks:
        fence.add_callback(each)
    for each in callbacks[:0:-1]:
        fence.remove_callback(each)
    fence.signal()
    assert (len(called), len(compared)) == (1, 0)


def test_a_callback_counts_each_time_that_it_is_added():
    fence, calls = Fence(), []
    for callback in [calls.append] * 3:
        fence.add_callback(callback)
    fence.remove_callback(calls.append)  # An equal method, though another object.
    fence.signal()
    assert len(calls) == 2


def test_an_interrupt_in_a_callback_is_raised_after_the_others():
    fence, calls = Fence(), []
    fence.add_callback(lambda _: sys.exit())
    fence.add_callback(calls.append)
    with pytest.raises(SystemExit):
        fence.signal()
    assert calls == [fence]
