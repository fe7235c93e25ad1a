"""Cancel scopes at each await, on both event loops."""

import threading

import anyio
import pytest

from nnsched import BadStateError, Fence, Runtime
from tests.fakes import PATIENCE, floats, model_of, plus_one

X = floats(1, 2, 3)


@pytest.fixture(params=["asyncio", "trio"])
def play(request, device):
    def play(scene, **options):
        async def main():
            async with Runtime([device], **options) as runtime:
                with anyio.fail_after(PATIENCE):
                    await scene(runtime)

        anyio.run(main, backend=request.param)

    return play


async def cancel(action, *arguments, when=anyio.wait_all_tasks_blocked, then=lambda: None):
    async def must_not_return():
        await action(*arguments)
        pytest.fail("it was not cancelled")

    async with anyio.create_task_group() as group:
        group.start_soon(must_not_return)
        await when()
        group.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
        then()


def test_compile(play, device):
    entered, go, prepare = Fence(), threading.Event(), device.prepare
    device.prepare = lambda *arguments: (entered.signal(), go.wait(PATIENCE), prepare(*arguments))[-1]

    async def scene(runtime):
        await cancel(runtime.compile, plus_one(), when=entered.wait)
        assert not device.steps
        go.set()

    play(scene)
    assert all(step.closed for step in device.steps)


def test_the_trial_runs_of_a_compilation(play, device):
    async def scene(runtime):
        device.go.clear()
        await cancel(lambda: runtime.compile(plus_one((None, 3)), max_batch=8), when=device.entered.wait)
        assert device.executed[0].stop.done()
        device.go.set()

    play(scene)
    assert (len(device.executed), device.steps[0].closed) == (1, True)


@pytest.mark.parametrize("queue_limit", [1, 2], ids=["for room", "for the device"])
def test_a_run_that_waits(play, device, queue_limit):
    async def scene(runtime):
        net = await runtime.compile(plus_one())
        device.go.clear()
        first = net.start(X)
        await device.entered
        await cancel(net.run, X)
        device.go.set()
        await first, await net.run(X)
        assert (len(device.executed), runtime.statistics().models["model"].cancelled) == (2, 1)

    play(scene, queue_limit=queue_limit)


@pytest.mark.parametrize("inline", [False, True])
def test_a_burst_keeps_its_state(play, device, inline):
    async def scene(runtime):
        net = await runtime.compile(model_of(lambda b, x, y: b.add(x, y), (3,), (3,)))
        if inline:
            device.steps[0].run_inline = lambda inputs: [sum(inputs)]
        async with net.burst(carry={net.outputs[0].name: "y"}) as stream:
            await stream.run(X)
            with anyio.CancelScope() as scope:
                scope.cancel()
                await stream.run(100 * X)
            assert scope.cancelled_caught
            assert (await stream.run(X))[0].tolist() == [2, 4, 6]

    play(scene)


def test_an_awaiter_and_a_nets_close_leave_the_run_going(play, device):
    async def scene(runtime):
        net = await runtime.compile(plus_one())
        execution = net.start(X, after=[ready := Fence()])
        await cancel(execution.fence.wait)
        await cancel(net.aclose)
        ready.signal()
        assert (await execution)[0].tolist() == [2, 3, 4]
        await net.aclose()
        assert device.steps[0].closed

    play(scene)


def test_a_runtimes_close_is_seen_through(play, device):
    async def scene(runtime):
        net = await runtime.compile(plus_one())
        device.go.clear()
        execution = net.start(X)
        await device.entered
        await cancel(runtime.aclose, then=device.go.set)
        assert (execution.done(), device.steps[0].closed) == (True, True)
        with pytest.raises(BadStateError):
            net.start(X)

    play(scene)


def test_calibration(play, device):
    async def scene(runtime):
        device.go.clear()
        await cancel(runtime.calibrate, when=device.entered.wait)
        device.go.set()

    play(scene)
    assert len(device.executed) == 1
    assert all(step.closed for step in device.steps)
