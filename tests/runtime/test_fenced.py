import asyncio
import gc
import time

import pytest

from nnsched import BadStateError, CancelledError, DeadlineError, Error, Fence, Priority, ResultCode
from tests.fakes import PATIENCE, FakeDevice, floats, model_of, plus_one, three_steps

X = floats(1, 2, 3)


@pytest.fixture
async def net(runtime):
    return await runtime.compile(plus_one())


def chain(net, length, **options):
    executions = [net.start(X, **options)]
    while len(executions) < length:
        executions.append(net.start(executions[-1].outputs[0]))
    return executions


@pytest.mark.parametrize("level", [27, 30])
@pytest.mark.parametrize("prompt", [True, False])
async def test_a_chain_completes_while_the_loop_is_blocked(open_runtime, level, prompt):
    driver = FakeDevice("driver", level, takes={"ADD", "MUL"}, figure=0.5, prompt=prompt)
    net = await open_runtime(driver, FakeDevice("cpu")).compile(three_steps(), placement="android")
    executions = chain(net, 3, after=[ready := Fence()])
    assert not driver.executed
    assert [len(waits) for _, waits in driver.submitted] == ([1] * 6 if level == 30 else [])
    ready.signal()
    assert executions[-1].wait_sync(PATIENCE)[0].tolist() == [22, 30, 38]
    assert level == 30 or not any(waits for _, waits in driver.submitted)


@pytest.mark.parametrize(
    ("level", "priority", "deadline", "padding"),
    [(29, Priority.MEDIUM, None, 0), (30, Priority.HIGH, 1e12, 0), (31, Priority.HIGH, 1e12, 52)],
)
async def test_a_device_is_told_only_what_its_level_takes(open_runtime, level, priority, deadline, padding):
    driver = FakeDevice("driver", level, takes={"ADD"}, figure=0.5)
    net = await open_runtime(driver, FakeDevice("cpu")).compile(three_steps(), placement="android")
    await net.run(X, priority=Priority.HIGH, deadline=1e12)
    (request,) = driver.executed
    assert (request.priority, request.deadline, request.outputs[0].padding) == (priority, deadline, padding)


async def test_independent_steps_overlap(open_runtime):
    first, second = FakeDevice("first", takes={"ABS"}), FakeDevice("second", takes={"NEG"})
    net = await open_runtime(first, second).compile(model_of(lambda b, x: (b.abs(x), b.neg(x))))
    first.go.clear(), second.go.clear()
    net.start(X)
    first.entered.wait_sync(PATIENCE), second.entered.wait_sync(PATIENCE)
    assert len(first.executed) == len(second.executed) == 1


@pytest.mark.parametrize("prompt", [True, False])
async def test_start_copies_plain_arrays_and_borrows_our_buffers(open_runtime, prompt):
    net = await open_runtime(FakeDevice(prompt=prompt)).compile(plus_one())
    ready, plain, (buffer,) = Fence(), X.copy(), net.allocate().inputs
    copied, borrowed = net.start(plain, after=[ready]), net.start(buffer, after=[ready])
    plain[:] = buffer[:] = 10
    ready.signal()
    assert ((await copied)[0].tolist(), (await borrowed)[0].tolist()) == ([2, 3, 4], [11, 11, 11])


async def test_run_reads_even_a_strided_input_only_after_its_fences(net):
    ready, frame = Fence(), floats(0, 0, 0)
    task = asyncio.create_task(net.run(frame[::-1], after=[ready]))
    await asyncio.sleep(0)
    frame[:] = X
    ready.signal()
    assert (await task)[0].tolist() == [4, 3, 2]


async def test_a_failure_flows_down_a_long_chain_with_its_cause(net, device):
    executions = chain(net, 1000, after=[ready := Fence()])
    ready.fail(cause := OSError("the camera is gone"))
    with pytest.raises(Error, match="the camera is gone") as caught:
        await executions[-1]
    assert (caught.value.__cause__, caught.value.code) == (cause, ResultCode.OP_FAILED)
    assert len(str(caught.value)) < 100
    assert not device.executed


async def test_cancellation_flows_downstream_only(net):
    first, second, third = chain(net, 3, after=[ready := Fence()])
    second.cancel()
    for execution in (second, third):
        with pytest.raises(CancelledError):
            await execution
    assert not first.done()
    ready.signal()
    await first
    first.cancel()
    assert (await first)[0].tolist() == [2, 3, 4]


async def test_cancelling_an_awaiter_or_dropping_the_handle_leaves_it_running(net):
    execution = net.start(X, after=[ready := Fence()])
    awaiters = [asyncio.ensure_future(execution) for _ in range(3)]
    follower = net.start(X, after=[net.start(X, after=[execution])])
    await asyncio.sleep(0)
    awaiters.pop().cancel()
    gc.collect()
    ready.signal()
    assert [result[0].tolist() for result in await asyncio.gather(*awaiters, follower)] == [[2, 3, 4]] * 3


async def test_only_the_run_signals_its_fence(net):
    with pytest.raises(BadStateError, match="cancel"):
        net.start(X, after=[Fence()]).fence.signal()


async def test_dependencies_inherit_a_higher_priority(net, device):
    device.go.clear()
    net.start(0 * X)
    await device.entered
    low = net.start(X + 10, priority=Priority.LOW)
    middle = net.start(low.outputs[0], priority=Priority.LOW)
    bystander = net.start(X + 20)
    net.start(X + 30, after=[middle.fence], priority=Priority.HIGH)
    device.go.set()
    await bystander
    assert [request.inputs[0].array[0] for request in device.executed] == [0, 11, 12, 31, 21]


async def test_a_failure_that_nobody_saw_is_logged_once(net, runtime, caplog):
    dropped, awaited, kept = Fence(), Fence(), Fence()
    chain(net, 3, after=[dropped])
    dropped.fail(Error("dropped"))
    assert [record.message.endswith("dropped") for record in caplog.records] == [True]
    last, held = chain(net, 3, after=[awaited])[-1], net.start(X, after=[kept])
    awaited.fail(Error("awaited")), kept.fail(Error("kept"))
    net.start(X, after=[Fence()]).cancel()
    with pytest.raises(Error):
        await last
    await runtime.aclose()
    del last, held
    gc.collect()
    assert [record.message.split()[-1] for record in caplog.records] == ["dropped", "kept"]


async def test_a_timeout_includes_waiting_and_needs_no_loop(net):
    execution = net.start(X, after=[Fence()], timeout=0.001, deadline=time.monotonic() + 1000)
    with pytest.raises(TimeoutError, match="missed its deadline") as caught:
        execution.wait_sync(PATIENCE)
    assert caught.value.code is ResultCode.MISSED_DEADLINE_TRANSIENT


async def test_work_past_its_deadline_is_not_submitted(net, device):
    with pytest.raises(DeadlineError):
        await net.run(X, deadline=time.monotonic() - 1)
    assert not device.submitted


async def test_a_pending_output_of_unknown_shape_is_checked_when_it_arrives(runtime, net):
    from_runtime = model_of(lambda b, x: b.tile(x, multiples=b.input("times", (1,), "int32")), (1,))
    repeat = await runtime.compile(from_runtime)
    assert (await net.run(repeat.start(floats(5), 3).outputs[0]))[0].tolist() == [6, 6, 6]
    with pytest.raises(ValueError, match=r"takes shape \[3\], not \[2\]"):
        await net.start(repeat.start(floats(5), 2).outputs[0])
