import asyncio
import dataclasses
import gc
import threading
import time
import tracemalloc

import numpy as np
import pytest

from nnsched import BadDataError, BadStateError, DeadlineError, Error, Fence, Priority, ResultCode, Runtime
from nnsched.runtime.engine.run import Run
from tests.fakes import PATIENCE, FakeDevice, floats, model_of, names, plus_one, settle

X = floats(1, 2, 3)


def firsts(device):
    return [request.inputs[0].array[0] for request in device.executed]


async def test_models_share_one_queue_on_a_device(runtime, device):
    one, other = await runtime.compile(plus_one()), await runtime.compile(plus_one())
    device.go.clear()
    executions = [one.start(0 * X)]
    await device.entered
    executions += [one.start(4 * X, priority=Priority.LOW), other.start(3 * X), one.start(2 * X, timeout=99)]
    executions += [other.start(X, priority=Priority.HIGH)]
    device.go.set()
    await asyncio.gather(*executions)
    assert firsts(device) == [0, 1, 2, 3, 4]


async def test_on_a_full_queue_start_raises_and_run_waits_by_deadline(open_runtime, device):
    runtime = open_runtime(device, queue_limit=1)
    net = await runtime.compile(plus_one())
    net.start(0 * X, after=[ready := Fence()])
    with pytest.raises(Error, match="queue is full") as caught:
        net.start(X)
    assert caught.value.code is ResultCode.RESOURCE_EXHAUSTED_TRANSIENT
    timeouts = {3: None, 2: 2000, 1: 1000, 9: 500}
    tasks = [asyncio.create_task(net.run(at * X, timeout=timeout)) for at, timeout in timeouts.items()]
    with pytest.raises(DeadlineError):
        await net.run(X, timeout=0.001)
    tasks.pop().cancel()
    await settle()
    counts = runtime.statistics().models["model"]
    assert (counts.in_flight, counts.waiting, len(device.submitted)) == (1, 3, 1)
    ready.signal()
    await asyncio.gather(*tasks)
    assert firsts(device) == [0, 1, 2, 3]


@pytest.mark.parametrize(("full", "other"), [(Priority.LOW, Priority.HIGH), (Priority.HIGH, Priority.LOW)])
async def test_a_full_queue_keeps_out_no_other_priority(open_runtime, device, full, other):
    net = await open_runtime(device, queue_limit=1).compile(plus_one())
    net.start(X, after=[Fence()], priority=full)
    assert (await net.start(X, priority=other))[0].tolist() == [2, 3, 4]


async def test_a_run_that_is_late_and_cancelled_at_once_logs_nothing(runtime, caplog):
    net = await runtime.compile(plus_one())
    task = asyncio.create_task(net.run(X, timeout=0))
    await asyncio.sleep(0)
    assert task.cancel()
    await asyncio.wait([task])
    await runtime.aclose()
    assert not caplog.records


async def test_a_compilation_that_misses_its_deadline_frees_what_it_prepared(runtime, device):
    with pytest.raises(DeadlineError, match="compilation"):
        runtime.compile_sync(plus_one(), deadline=time.monotonic())
    assert not device.shown
    go, prepare = threading.Event(), device.prepare
    device.prepare = lambda *arguments: (go.wait(PATIENCE), prepare(*arguments))[-1]
    with pytest.raises(DeadlineError, match="compilation"):
        await runtime.compile(plus_one(), timeout=0.02)
    go.set()
    assert (await (await runtime.compile(plus_one(), timeout=PATIENCE)).run(X))[0].tolist() == [2, 3, 4]
    await runtime.aclose()
    assert all(step.closed for step in device.steps)


@pytest.mark.parametrize("hang_timeout", [0, -1, float("nan"), "1"])
def test_hang_timeout_is_checked(device, hang_timeout):
    with pytest.raises(BadDataError, match="hang_timeout"):
        Runtime([device], hang_timeout=hang_timeout)


async def test_statistics_count_each_run_once_and_outlive_its_net(runtime, device):
    net = await runtime.compile(plus_one())
    before = runtime.statistics()
    await net.run(X), await net.start(X)
    net.start(X, after=[Fence()]).cancel()
    (broken := Fence()).fail(OSError("no camera"))
    await asyncio.gather(net.start(X, after=[broken]), net.run(X, timeout=0), return_exceptions=True)
    await net.aclose()
    with pytest.raises(BadStateError):
        await net.run(X)
    await (await runtime.compile(plus_one())).run(X)
    after = runtime.statistics()
    counts = after.models["model"]
    assert (counts.succeeded, counts.cancelled, counts.failed, counts.missed_deadlines) == (3, 1, 1, 1)
    assert counts.total_latency / 3 <= counts.worst_latency < counts.total_latency
    assert (before.models["model"].succeeded, list(after.devices)) == (0, ["cpu"])
    with pytest.raises(dataclasses.FrozenInstanceError):
        counts.failed = 0
    with pytest.raises(TypeError):
        after.models["model"] = counts


async def test_memory_is_level_over_swaps_of_a_model_under_load():
    x, swaps = np.ones((1, 1 << 14), np.float32), 100

    async def compile_(at):
        model = model_of(lambda b, x: b.add(x, np.full(1 << 14, at, np.float32)), (None, 1 << 14))
        return await runtime.compile(model, shapes=[x.shape], max_batch=1 if at % 5 else 2)

    async def client():
        while not stopping:
            (y,) = await net.run(x, timeout=PATIENCE, loop_timeout=1)
            seen.add(y[0, -1])

    async with Runtime() as runtime:
        net, stopping, seen, sizes = await compile_(0), False, set(), []
        clients = [asyncio.create_task(client()) for _ in range(4)]
        tracemalloc.start()
        try:
            for at in range(1, swaps + 1):
                old, net = net, await compile_(at)
                await old.aclose()
                if at in (5, swaps):
                    gc.collect()
                    sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
            stopping = True
        await asyncio.gather(*clients)
    assert len(seen) > swaps // 2
    assert sizes[1] - sizes[0] < swaps * x.nbytes / 4


async def test_later_compilations_place_by_what_calibration_found(open_runtime, device, monkeypatch):
    boastful = FakeDevice("npu", figure=0.01)
    runtime, model = open_runtime(boastful, device), plus_one((1 << 20,))
    slow = dataclasses.replace(boastful.costs, launch_seconds=1)
    monkeypatch.setattr("nnsched.runtime.runtime.calibrate", lambda devices, stop: {devices[0]: slow})
    before = await runtime.compile(model)
    await runtime.calibrate()
    assert (names(before.plan), names((await runtime.compile(model)).plan)) == (["npu"], ["cpu"])


async def test_a_run_may_end_before_it_hears_that_it_has_a_place(open_runtime, device, monkeypatch):
    """Another thread has signalled its turn, and has yet to call back."""
    net = await open_runtime(device, queue_limit=1).compile(plus_one())
    monkeypatch.setattr(Run, "_proceed", lambda *_: None)
    net.start(X, after=[ready := Fence()])
    waiting = asyncio.create_task(net.run(X, timeout=PATIENCE / 4))
    await settle()
    ready.signal()
    assert (await waiting)[0].tolist() == [2, 3, 4]
