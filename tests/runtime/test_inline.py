"""A run that is computed on its caller's thread has the same guarantees as any other."""

import asyncio
import threading

import pytest

from nnsched import BadStateError, Error, Fence, ResultCode
from tests.fakes import PATIENCE, FakeDevice, floats, plus_one, settle
from tests.runtime.clock import skip

X = floats(1, 2, 3)


class InlineDevice(FakeDevice):
    """Its steps add one on the calling thread. `before` is called first, and may raise or block."""

    def __init__(self):
        super().__init__("npu", figure=0.01)
        self.before, self.inline_steps = lambda: None, []

    def prepare(self, graph, options):
        step = super().prepare(graph, options)

        def run_inline(inputs):
            self.inline_steps.append(step)
            self.before()
            assert not step.closed
            return [inputs[0] + 1]

        step.run_inline = run_inline
        return step


def die():
    raise Error("gone", ResultCode.DEAD_OBJECT)


@pytest.fixture
def npu():
    return InlineDevice()


@pytest.fixture(params=["plain", "bound", "burst"])
def launch(request):
    ways = {
        "plain": lambda net: net.run_sync(X),
        "bound": lambda net: net.bind(X, out=X.copy()).run_sync(),
        "burst": lambda net: net.burst().run_sync(X),
    }
    return ways[request.param]


async def test_it_falls_back_when_its_device_fails(open_runtime, npu, device, launch):
    runtime = open_runtime(npu, device)
    net = await runtime.compile(plus_one(), placement="android")
    npu.before = die
    result = launch(net)
    assert result[0].tolist() == [2, 3, 4]
    assert [(each.error.code, each.remedy) for each in result.fallbacks] == [
        (ResultCode.DEAD_OBJECT, "ran it on cpu")
    ]
    assert (runtime.statistics().devices["npu"].state, npu.submitted) == ("dead", [])


async def test_without_fallback_its_failure_is_raised_and_counted(open_runtime, npu, launch):
    runtime = open_runtime(npu, strict=True)
    net = await runtime.compile(plus_one())
    npu.before = die
    with pytest.raises(Error, match="step 0 on npu: gone"):
        launch(net)
    assert (runtime.statistics().models["model"].failed, npu.submitted) == (1, [])


async def test_it_never_uses_a_step_that_died_with_its_device(open_runtime, npu, device, launch):
    runtime = open_runtime(npu, device)
    net = await runtime.compile(plus_one(), placement="android")
    npu.steps[0].execute = lambda _: die()
    assert (await net.start(X)).fallbacks
    assert launch(net).fallbacks
    skip(runtime, 100)
    assert not (await net.start(X)).fallbacks
    assert launch(net)[0].tolist() == [2, 3, 4]
    assert (npu.steps[0].closed, npu.inline_steps) == (True, [npu.steps[1]])


async def test_it_is_in_its_devices_statistics(open_runtime, npu, launch):
    runtime, seen = open_runtime(npu), []
    net = await runtime.compile(plus_one())
    npu.before = lambda: seen.append(runtime.statistics().devices["npu"].in_flight)
    launch(net), launch(net)
    counts = runtime.statistics().devices["npu"]
    assert (counts.requests, counts.in_flight, seen) == (2, 0, [1, 1])
    assert counts.busy_seconds > 0


@pytest.mark.parametrize("closed", ["net", "runtime"])
async def test_closing_waits_for_it(open_runtime, npu, launch, closed):
    runtime, entered, go = open_runtime(npu), Fence(), threading.Event()
    net = await runtime.compile(plus_one())
    npu.before = lambda: (entered.signal(), go.wait(PATIENCE))
    running = asyncio.create_task(asyncio.to_thread(launch, net))
    await entered
    closing = asyncio.create_task((net if closed == "net" else runtime).aclose())
    await settle(), await asyncio.sleep(0.02)
    early = closing.done(), npu.steps[0].closed
    go.set()
    assert (await running)[0].tolist() == [2, 3, 4]
    await closing
    assert (early, npu.steps[0].closed) == ((False, False), True)


@pytest.mark.parametrize("closed", ["net", "runtime"])
async def test_closing_from_inside_it_as_a_signal_handler_might(open_runtime, npu, closed):
    runtime = open_runtime(npu)
    net = await runtime.compile(plus_one())
    npu.before = (net if closed == "net" else runtime).close
    assert net.run_sync(X)[0].tolist() == [2, 3, 4]
    await net.aclose()
    assert npu.steps[0].closed


async def test_a_binding_is_busy_until_its_caller_has_the_result(open_runtime, npu):
    binding = (await open_runtime(npu).compile(plus_one())).bind(X, out=X.copy())
    first, second = await asyncio.gather(binding.run(), binding.run(), return_exceptions=True)
    assert first[0].tolist() == [2, 3, 4]
    assert isinstance(second, BadStateError)
