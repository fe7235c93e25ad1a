"""What every host must do. A module that imports these tests supplies `host`, a fixture with its class."""

import asyncio
import gc
import os
import re
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import nnsched
from nnsched import Fence, Priority, ResultCode
from nnsched.devices import CpuDevice, PrepareOptions, ReferenceDevice, Request, Slot
from nnsched.devices.cache import CacheEntry
from nnsched.devices.remote.router import WINDOW
from nnsched.testing import check_device
from tests.devices.hosting.puppet import CRASH, FREEZE, HOLD, REFUSE, Journal, Puppet, is_gone, until
from tests.fakes import PATIENCE, doubling_until, floats, model_of, plus_one, three_steps


def shared_memory():
    """Our mappings and descriptors of it, and the files that stand for it."""
    gc.collect()
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:nnsched" in line]
    descriptors = [each for each in Path("/proc/self/fd").iterdir() if "memfd:nnsched" in str(each.resolve())]
    return {*mappings, *descriptors}


@pytest.fixture
def journal(tmp_path):
    """Afterwards, no driver and no shared memory may be left."""
    before, journal = shared_memory(), Journal(tmp_path)
    yield journal
    until(lambda: all(is_gone(each["pid"]) for each in journal.events("open")))
    until(lambda: shared_memory() <= before)  # A device that was dropped closes on a thread of its own.


@pytest.fixture(scope="module")
def shared(host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    with nnsched.Runtime([host(partial(Puppet, folder))]) as runtime:
        yield runtime, folder


@pytest.fixture
def stage(shared):
    """A runtime whose driver tests share, since starting one is slow, and a journal that starts empty."""
    runtime, folder = shared
    (folder / "journal").write_text("")
    yield runtime, (journal := Journal(folder))
    journal.let_go()


def run_the_manual(*, blocks):
    page = Path(__file__).parents[3] / "docs" / "hosting.md"
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[:blocks]), {})


def held(net, journal):
    journal.hold()
    execution = net.start(floats(HOLD, 0, 0))
    journal.wait("run")
    return execution


def test_it_agrees_with_the_reference(stage):
    (device,) = stage[0].devices
    assert sum(check_device(device, range(12)).checked.values()) > 50


def test_it_describes_its_device_and_adds_the_trip_to_its_costs(stage):
    (device,) = stage[0].devices
    assert device.name.startswith("puppet@")
    assert device.costs.by_kind == Puppet.costs.by_kind
    assert device.costs.launch_seconds > Puppet.costs.launch_seconds
    assert device.supports(three_steps().graph) == [None, "it dislikes ABS", None]
    with nnsched.Runtime([device, CpuDevice()]) as runtime:
        assert [step.device.name for step in runtime.compile_sync(plus_one()).plan.steps] == ["cpu"]


def test_weights_and_shapes_of_any_size_cross(stage):
    weights = np.random.default_rng(0).random((300, 200), np.float32)
    model = model_of(lambda b, x, y: (b.add(x, weights[0]), b.mul(y, weights.T)), (None, 200), ())
    net = stage[0].compile_sync(model)
    assert net.inputs[0].preference == nnsched.MemoryPreference(1024, 256)
    for rows in (1, 0, 300, 2):
        sums, products = net.run_sync(weights[:rows], np.float32(2))
        np.testing.assert_array_equal(sums, weights[:rows] + weights[0])
        np.testing.assert_array_equal(products, 2 * weights.T)
    assert stage[0].compile_sync(doubling_until(9)).run_sync(floats(1))[0] == 16


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_an_output_of_unknown_shape_comes_back_with_its_timing(stage, size):
    step = stage[0].devices[0].prepare(plus_one((None,)).graph, PrepareOptions())
    request = Request([Slot(np.arange(size, dtype=np.float32))], [Slot()], timed=True)
    step.submit(request, ()).wait_sync(PATIENCE)
    np.testing.assert_array_equal(request.outputs[0].array, np.arange(size) + 1)
    assert request.started is not None
    assert request.hardware_seconds == 0.125
    step.close()
    stage[1].wait("free")


def test_errors_keep_their_class_code_and_words(stage):
    net = stage[0].compile_sync(plus_one())
    with pytest.raises(nnsched.BadDataError, match="an index is déplacé"):
        net.run_sync(floats(REFUSE, 0, 0))
    step = stage[0].devices[0].prepare(plus_one((None,)).graph, PrepareOptions())
    with pytest.raises(nnsched.Error) as raised:
        step.submit(Request([Slot(floats(1, 2))], [Slot(floats(0))]), ()).wait_sync(PATIENCE)
    assert raised.value.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE


async def test_each_of_a_crowd_of_runs_gets_its_own_answer(stage):
    net, firsts = await stage[0].compile(plus_one()), [REFUSE if at % 9 == 8 else at for at in range(120)]
    await net.run(floats(0, 0, 0))  # Ray sends runs together once it knows that they are quick.
    results = await asyncio.gather(*(net.run(floats(each, 0, 0)) for each in firsts), return_exceptions=True)
    got = [REFUSE if isinstance(each, nnsched.BadDataError) else each[0][0] - 1 for each in results]
    assert got == firsts


def test_the_driver_reads_and_fills_the_applications_cache(stage, tmp_path):
    for _ in range(2):
        stage[0].devices[0].prepare(plus_one().graph, PrepareOptions(cache=CacheEntry(tmp_path, str)))
    assert [each["cached"] for each in stage[1].events("prepare")] == [None, "compiled"]


def test_cancellation_reaches_the_driver(stage):
    runtime, journal = stage
    execution = held(net := runtime.compile_sync(plus_one()), journal)
    execution.cancel()
    with pytest.raises(nnsched.CancelledError):
        execution.fence.wait_sync(PATIENCE)
    journal.wait("stopped")
    assert net.run_sync(floats(1, 2, 3), timeout=PATIENCE)[0].tolist() == [2, 3, 4]


def test_priorities_and_deadlines_cross_and_overtake_a_full_window(stage):
    runtime, journal = stage
    first = held(net := runtime.compile_sync(plus_one()), journal)
    ordinary = [net.start(floats(1, at, 0)) for at in range(3 * WINDOW)]
    urgent = net.start(floats(2, 0, 0), priority=Priority.HIGH, timeout=500)
    journal.wait("submit", WINDOW + 1)
    ordinary.pop().cancel()
    journal.let_go()
    for each in (first, urgent, *ordinary):
        each.fence.wait_sync(PATIENCE)
    runs = journal.events("run")
    assert (runs[1]["first"], runs[1]["priority"], len(runs)) == (2, Priority.HIGH, 3 * WINDOW + 1)
    assert 400 < runs[1]["seconds"] <= 500


def test_a_promotion_reaches_the_driver(stage):
    runtime, journal = stage
    first = held(net := runtime.compile_sync(plus_one()), journal)
    ordinary, lowly = net.start(floats(1, 0, 0)), net.start(floats(2, 0, 0), priority=Priority.LOW)
    journal.wait("submit", 3)
    urgent = net.start(floats(3, 0, 0), after=[lowly], priority=Priority.HIGH)
    last = net.start(floats(4, 0, 0), priority=Priority.LOW)
    runtime.devices[0].supports(plus_one().graph)  # By its answer, all of that has arrived.
    journal.let_go()
    for each in (first, ordinary, urgent, last):
        each.fence.wait_sync(PATIENCE)
    assert journal.events("run")[1]["first"] == 2


async def test_inputs_are_read_once_fences_have_signalled_and_a_failure_flows_on(stage):
    net, ready, broken = await stage[0].compile(plus_one()), Fence(), Fence()
    (buffer,) = net.allocate().inputs
    chain = [net.start(buffer, after=[ready])]
    while len(chain) < 3 * WINDOW:
        chain.append(net.start(chain[-1].outputs[0]))
    doomed = net.start(buffer, after=[broken])
    buffer[:] = 1, 2, 3
    ready.signal()
    broken.fail(OSError("no camera"))
    assert (await chain[-1])[0].tolist() == [3 * WINDOW + each for each in (1, 2, 3)]
    with pytest.raises(nnsched.Error, match="no camera"):
        await doomed


async def test_killing_the_driver_under_load_loses_no_request(host, journal):
    device = host(partial(Puppet, journal.folder))
    async with nnsched.Runtime([device, ReferenceDevice()]) as runtime:
        net = await runtime.compile(plus_one(), placement="android")
        runs = [held(net, journal), *(net.start(floats(at, 0, 0)) for at in range(3 * WINDOW))]
        os.kill(victim := journal.wait("open")["pid"], signal.SIGKILL)
        results = [await each for each in runs]
        assert [each[0][0] for each in results] == list(range(3 * WINDOW + 1))
        assert {each.fallbacks[0].error.code for each in results} == {ResultCode.DEAD_OBJECT}
        until(lambda: not net.run_sync(floats(7, 0, 0)).fallbacks)
        assert journal.events("run")[-1]["pid"] == journal.wait("open", 2)["pid"] != victim
    assert [each["pid"] for each in journal.events("close")] == [journal.wait("open", 2)["pid"]]


def test_a_driver_that_hangs_or_crashes_is_started_again(host, journal):
    with nnsched.Runtime([host(partial(Puppet, journal.folder), hang_timeout=3)]) as runtime:
        net = runtime.compile_sync(plus_one())
        for fault, words in ((FREEZE, "hung for more than 3 s"), (CRASH, "its driver (exited|was lost)")):
            with pytest.raises(nnsched.Error, match=words) as raised:
                net.run_sync(floats(fault, 0, 0))
            assert raised.value.code is ResultCode.DEAD_OBJECT
            assert net.run_sync(floats(1, 2, 3))[0].tolist() == [2, 3, 4]
    assert len(journal.events("open")) == 3


def test_a_device_that_cannot_be_made_says_why(host):
    with pytest.raises(nnsched.Error, match=r"device Puppet@\w+: making it: TypeError.*'folder'"):
        host(Puppet)
    with pytest.raises(nnsched.BadDataError, match="give its name or class"):
        host(ReferenceDevice())
    with pytest.raises(nnsched.BadDataError, match="hang_timeout"):
        host("cpu", hang_timeout=0)
