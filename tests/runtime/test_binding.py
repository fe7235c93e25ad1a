"""Reusable executions, and what devices learn of them, of bursts and of timing at each level."""

import asyncio

import pytest

from nnsched import (
    BadDataError,
    BadStateError,
    DeadlineError,
    Fence,
    InsufficientSizeError,
    Region,
    Timing,
)
from nnsched.devices import CpuDevice, SimulatedDevice
from tests.fakes import PATIENCE, FakeDevice, floats, model_of, plus_one, three_steps

X = floats(1, 2, 3)


@pytest.mark.parametrize("make", [FakeDevice, CpuDevice])
async def test_each_launch_reads_what_the_inputs_hold_then(open_runtime, make):
    net = await open_runtime(make()).compile(plus_one())
    x, y, ready = X.copy(), floats(0, 0, 0), Fence()
    binding = net.bind(x, out=y)
    assert (await binding.run())[0] is y
    x += 10
    assert binding.run_sync()[0].tolist() == y.tolist() == [12, 13, 14]
    execution = binding.start(after=[ready])
    x += 10
    ready.signal()
    await execution
    assert y.tolist() == [22, 23, 24]
    short = net.bind(x, out=Region(bytearray(8)))
    for _ in range(2):
        with pytest.raises(InsufficientSizeError) as caught:
            await short.run()
        assert caught.value.shapes == ((3,),)


async def test_a_strided_input_is_read_anew_too(runtime):
    x = floats(1, 0, 2, 0, 3, 0)
    binding = (await runtime.compile(plus_one())).bind(x[::2])
    first = await binding.start()
    x *= 2
    assert (first[0].tolist(), (await binding.start())[0].tolist()) == ([2, 3, 4], [3, 5, 7])


async def test_a_binding_takes_one_run_at_a_time(runtime):
    binding = (await runtime.compile(plus_one())).bind(X)
    execution = binding.start(after=[ready := Fence()])
    for launch in (binding.start, binding.run_sync):
        with pytest.raises(BadStateError, match="busy"):
            launch()
    ready.signal()
    await execution
    assert binding.run_sync()[0].tolist() == [2, 3, 4]


async def test_what_cannot_be_bound_or_launched_is_refused(runtime):
    net, other = await runtime.compile(plus_one()), await runtime.compile(plus_one())
    for call, message in [
        (lambda: net.bind(X[:2]), "takes shape"),
        (lambda: net.bind(X, out=floats(0)), "must have shape"),
        (lambda: net.bind(X).start(out=X.copy()), "has its outputs already"),
        (lambda: net.bind(X).run_sync(burst=other.burst()), "this net's burst"),
        (lambda: net.start(X, timing=1), "True or False"),
    ]:
        with pytest.raises(BadDataError, match=message):
            call()
    (burst := net.burst()).close()
    with pytest.raises(BadStateError, match="closed"):
        net.bind(X).run_sync(burst=burst)


async def test_a_binding_advances_the_burst_that_it_is_given(runtime):
    net = await runtime.compile(model_of(lambda b, x, y: b.add(x, y), (3,), (3,)))
    burst = net.burst(carry={net.outputs[0].name: "y"})
    await net.bind(X, X).run(burst=burst)
    assert (await burst.run(X))[0].tolist() == [3, 6, 9]


@pytest.mark.parametrize(
    ("profile", "by_burst", "by_binding"),
    [("hidl-1.1", 0, 0), ("hidl-1.2", 2, 0), ("aidl-3", 2, 0), ("aidl-4", 2, 2)],
)
async def test_a_device_knows_a_burst_or_a_binding_again_by_its_level(
    open_runtime, profile, by_burst, by_binding
):
    net = await open_runtime(device := SimulatedDevice(profile)).compile(plus_one())
    burst, binding = net.burst(), net.bind(X)
    for _ in range(3):
        await net.run(X), await net.burst().run(X), await burst.run(X)
    assert device.warm_launches == by_burst
    for _ in range(3):
        await binding.run()
    assert device.warm_launches == by_burst + by_binding


@pytest.mark.parametrize("profile", ["hidl-1.2", "aidl-1"])
async def test_timing_leaves_the_wait_for_fences_out_of_the_last_two(open_runtime, profile):
    net = await open_runtime(device := SimulatedDevice(profile)).compile(plus_one())
    assert (await net.run(X)).timing is None
    execution = net.start(X, after=[ready := Fence()], timing=True)
    await asyncio.sleep(0.02)
    ready.signal()
    timing = (await execution).timing
    assert 0 <= timing.on_hardware == timing.fenced_on_hardware < timing.fenced_in_driver <= timing.in_driver
    assert (timing.in_driver - timing.fenced_in_driver > 0.019) == (device.feature_level >= 30)


@pytest.mark.parametrize("profiles", [[], ["hidl-1.1"]])
async def test_timing_is_unavailable_on_the_cpu_and_below_level_29(open_runtime, profiles):
    runtime = open_runtime(*map(SimulatedDevice, profiles), CpuDevice())
    net = await runtime.compile(plus_one(), placement="android")
    assert (await net.run(X, timing=True)).timing == Timing(None, None, None, None)


async def test_a_fenced_timeout_counts_from_the_last_fence(runtime, device):
    net, ready = await runtime.compile(three_steps()), Fence()
    device.go.clear()
    execution = net.start(X, after=[ready], fenced_timeout=0.01)
    await asyncio.sleep(0.03)
    assert not execution.done()
    ready.signal()
    with pytest.raises(DeadlineError, match="missed its deadline"):
        device.submitted[0][0].stop.wait_sync(PATIENCE)
    device.go.set()
    with pytest.raises(DeadlineError):
        await execution
