import asyncio
import random
import time

import numpy as np
import pytest

from nnsched import BadDataError, CancelledError, DeadlineError, Error, Fence, ModelBuilder, Priority, Trace
from nnsched.devices import CpuDevice
from tests.data import data_path
from tests.fakes import FakeDevice, floats, model_of, plus_one, settle, three_steps


def row(value, width=3, rows=1):
    return np.full((rows, width), value, np.float32)


def shapes(device):
    return [request.inputs[0].array.shape for request in device.executed]


@pytest.fixture
def held(runtime, device):
    """Compiles a net, and leaves the device held with the two runs that it takes before others wait."""

    async def compile_(model=None, filler=None, max_batch=4):
        model, filler = (plus_one((None, None)), row(0)) if model is None else (model, filler)
        net = await runtime.compile(model, shapes=[filler.shape], max_batch=max_batch)
        device.go.clear()
        device.entered = Fence()
        net.start(filler), net.start(filler)
        await device.entered
        device.executed.clear()
        return net

    return compile_


async def test_a_lone_run_goes_at_once_and_as_it_is(runtime, device):
    net, x = await runtime.compile(plus_one((None, 3)), max_batch=6), row(1)
    assert shapes(device)[-4:] == [(6, 3), (4, 3), (2, 3), (1, 3)]
    assert (await net.run(x))[0].tolist() == [[2, 2, 2]]
    assert device.executed[-1].inputs[0].array is x


async def test_runs_that_wait_are_merged_and_get_results_of_their_own(held, runtime, device):
    net, out = await held(), row(0)
    executions = [net.start(row(at)) for at in range(6)] + [net.start(row(6), out=out)]
    device.go.set()
    results = [(await each)[0] for each in executions]
    assert [each.tolist() for each in results] == [row(at + 1).tolist() for at in range(7)]
    assert shapes(device)[1:] == [(4, 3), (2, 3), (1, 3)]
    assert results[-1] is out
    assert all(each.flags.owndata for each in results[:-1])
    counts = runtime.statistics().models["model"]
    assert (counts.succeeded, counts.batches, counts.merged_runs) == (9, 2, 6)


async def test_only_runs_whose_other_extents_agree_are_merged(held, device):
    net = await held()
    given = [row(1), row(2, width=5), row(3, rows=3), row(4, width=5, rows=2), row(5, rows=9), row(6, rows=0)]
    executions = [net.start(each) for each in given]
    device.go.set()
    assert [(await each)[0].tolist() for each in executions] == [(each + 1).tolist() for each in given]
    assert sorted(shapes(device)[1:]) == [(0, 3), (3, 5), (4, 3), (9, 3)]


async def test_a_batch_of_new_shapes_holds_up_no_lone_run(held, device):
    net = await held()
    executions = [net.start(row(at, width=5)) for at in range(4)] + [net.start(row(9))]
    device.submitted[-1][0].stop.fail(CancelledError("room for one more flight"))
    assert [request.inputs[0].array.shape for request, _ in device.submitted[-2:]] == [(4, 5), (1, 3)]
    device.go.set()
    await asyncio.gather(*executions)


async def test_an_urgent_run_waits_for_no_batch_and_hurries_what_it_needs(held, device):
    net = await held()
    executions = [net.start(row(at)) for at in range(1, 4)]
    urgent = net.start(row(9), priority=Priority.HIGH)
    net.start(executions[2].outputs[0], priority=Priority.HIGH)
    device.go.set()
    await asyncio.gather(urgent, *executions)
    assert [request.inputs[0].array[0, 0] for request in device.executed[:2]] == [9, 3]


async def test_each_run_keeps_its_own_cancellation_and_deadline(held, device):
    net, out, trace, far = await held(), row(0), Trace(), time.monotonic() + 1000
    never = net.start(row(7))
    cancelled = net.start(row(1), out=out, deadline=far)
    late = net.start(row(2), deadline=far + 1)
    kept = [net.start(row(at), deadline=far + at, trace=trace) for at in (3, 4)]
    never.cancel()
    device.submitted[-1][0].stop.fail(CancelledError("room for one more flight"))
    batch = device.submitted[-1][0]
    assert (batch.inputs[0].array[:, 0].tolist(), batch.deadline) == ([1, 2, 3, 4], far + 4)
    cancelled.cancel(), late.fence.run.expire()
    assert isinstance(cancelled.fence.error, CancelledError)
    assert isinstance(late.fence.error, DeadlineError)
    device.go.set()
    assert [(await each)[0][0, 0] for each in kept] == [4, 5]
    assert not out.any()
    assert [[step.device for step in run.steps] for run in trace.runs] == [["cpu"], ["cpu"]]


async def test_a_batch_that_nobody_wants_is_stopped_and_keeps_its_net_meanwhile(runtime, device):
    net, step = await runtime.compile(plus_one((None, 3)), max_batch=2), device.steps[0]
    given = []
    step.submit = lambda request, _: (given.append((request, fence := Fence())), fence)[-1]
    executions = [net.start(row(at)) for at in range(4)]
    given[0][1].fail(BadDataError("room for the batch")), given[1][1].fail(BadDataError("and for no more"))
    await asyncio.gather(*executions[:2], return_exceptions=True)
    batch, returned = given[2]
    executions[2].cancel()
    assert not batch.stop.done()
    executions[3].cancel()
    closing = asyncio.create_task(net.aclose())
    await settle()
    closed_early = step.closed
    returned.fail(batch.stop.error)
    await closing
    assert (closed_early, step.closed) == (False, True)


async def test_one_runs_bad_data_fails_no_other(held, device):
    b = ModelBuilder()
    lookup = b.build(b.gather(floats(5, 6, 7), b.input("at", (None,), np.int32), axis=0))
    net = await held(lookup, np.int32([0]))
    executions = [net.start(np.int32([at])) for at in (0, 1, 99, 2)]
    device.go.set()
    with pytest.raises(BadDataError, match="99"):
        await executions.pop(2)
    assert [(await each)[0].tolist() for each in executions] == [[5], [6], [7]]


async def test_a_devices_failure_reaches_every_run_in_the_batch(held, device):
    net = await held()
    executions = [net.start(row(at)) for at in range(2)]
    device.fails.add("run")
    device.go.set()
    for each in executions:
        with pytest.raises(Error, match="run broke"):
            await each


def interleaved(b, x):
    return b.reshape(b.transpose(x, perm=(1, 0)), shape=(-1, 3))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (plus_one((1, 3)), "'x' has no free first axis"),
        (model_of(lambda b, x: b.sub(x, b.mean(x, axes=(0,))), (None, 3)), r"MEAN\): it combines the rows"),
        (model_of(lambda b, x: b.softmax(x, axis=0), (None, 3)), r"SOFTMAX\): it works along the batch"),
        (model_of(lambda b, x: b.transpose(x, perm=(1, 0)), (None, 3)), "not have the batch as its first"),
        (model_of(lambda b, x: b.reshape(x, shape=(1, 3)), (None, 3)), "does not take other batch sizes"),
        (model_of(interleaved, (None, 3)), "depended on the rest of its batch"),
    ],
)
async def test_a_model_whose_rows_do_not_stay_apart_is_refused(runtime, device, model, reason):
    with pytest.raises(BadDataError, match=f"model cannot be compiled with max_batch: .*{reason}"):
        await runtime.compile(model, max_batch=2)
    assert all(step.closed for step in device.steps)


async def test_an_axis_that_is_compiled_as_one_hides_nothing(runtime):
    def across(b, x):
        return b.reshape(b.transpose(x, perm=(1, 0)), shape=b.shape(x))

    with pytest.raises(BadDataError, match="depended on the rest"):
        await runtime.compile(model_of(across, (None, None)), shapes=[(1, 1)], max_batch=2)


async def test_attention_over_tokens_of_any_length(runtime, device):
    b, table = ModelBuilder(), np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    ids, mask, kinds = (b.input(name, (None, None), np.int64) for name in ("ids", "mask", "kinds"))
    x = b.add(b.gather(table, ids, axis=0), b.gather(table, kinds, axis=0))
    scores = b.batch_matmul(x, b.transpose(x, perm=(0, 2, 1)))
    scores = b.add(scores, b.expand_dims(b.gather(floats(-99, 0), mask, axis=0), axis=1))
    net = await runtime.compile(b.build(b.batch_matmul(b.softmax(scores), x)), max_batch=4)
    given = [[np.arange(at, at + 5 + at % 2)[None] % n for n in (50, 2, 3)] for at in range(20)]
    device.go.clear()
    executions = [net.start(*each) for each in given]
    device.go.set()
    for execution, inputs in zip(executions, given, strict=True):
        np.testing.assert_allclose((await execution)[0], (await net.run(*inputs))[0], atol=1e-5)
    assert runtime.statistics().models["model"].batches


@pytest.mark.parametrize("max_batch", [0, 2.0, None, 10**6])
async def test_max_batch_is_checked(runtime, max_batch):
    with pytest.raises(BadDataError, match="max_batch must be"):
        await runtime.compile(plus_one(), max_batch=max_batch)


async def test_a_crowd_of_runs_of_any_length_on_a_split_model(open_runtime):
    runtime = open_runtime(
        FakeDevice("npu", takes=("ADD", "MUL"), figure=0.1, prompt=False), FakeDevice("cpu")
    )
    net, rng = (
        await runtime.compile(three_steps((None, None)), placement="android", max_batch=8),
        random.Random(0),
    )
    given = [row(at, rng.choice([2, 3]), rng.choice([1, 1, 2])) for at in range(300)]
    tasks = [asyncio.create_task(net.run(x, priority=rng.choice(list(Priority)))) for x in given]
    await settle()
    dropped = {task for task in rng.sample(tasks, 60) if task.cancel()}
    await asyncio.wait(tasks)
    for task, x in zip(tasks, given, strict=True):
        assert task.cancelled() if task in dropped else task.result()[0].tolist() == (2 * x + 2).tolist()
    assert runtime.statistics().models["model"].batches
    await net.aclose()


async def test_a_file_with_a_stored_batch_of_one(open_runtime):
    runtime = open_runtime(CpuDevice(threads=2))
    net = await runtime.compile(data_path("models", "kws_int8.tflite"), max_batch=4)
    given = np.random.default_rng(0).integers(-128, 128, (12, *net.inputs[0].shape), np.int8)
    ready = Fence()
    executions = [net.start(x, after=[ready]) for x in given]
    ready.signal()
    merged = [(await each)[0].tolist() for each in executions]
    assert runtime.statistics().models[net.name].batches
    assert merged == [net.run_sync(x)[0].tolist() for x in given]
