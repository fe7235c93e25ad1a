import threading
from dataclasses import replace

import pytest

from nnsched import BadDataError, Error, ExecutionPreference, Model, ModelBuilder, ResultCode, Runtime
from nnsched.devices.capabilities import Capability
from nnsched.memory.packing import strategy_for
from nnsched.runtime.compile.compiler import CompileOptions, plan_graph
from nnsched.runtime.health.monitor import HealthMonitor
from tests.fakes import PATIENCE, FakeDevice, floats, model_of, names, plus_one, three_steps

X = floats(1, 2, 3)


@pytest.fixture
def driver():
    return FakeDevice("driver", 30, takes={"ADD", "MUL"}, figure=0.5)


async def test_devices_are_asked_and_steps_prepared_concurrently_off_the_loop(open_runtime, driver, device):
    threads = set()

    def meeting(method, barrier):
        return lambda *given: (
            threads.add(threading.current_thread()),
            barrier.wait(PATIENCE),
            method(*given),
        )[-1]

    asked, preparing = threading.Barrier(2), threading.Barrier(3)
    for each in (driver, device):
        each.supports, each.prepare = meeting(each.supports, asked), meeting(each.prepare, preparing)
    net = await open_runtime(driver, device, strict=True).compile(three_steps(), placement="android")
    assert names(net.plan) == ["driver", "cpu", "driver"]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("capabilities", "packing"),
    [
        (Capability.NONE, None),
        (Capability.MULTI_AXIS_PACKING, None),
        (Capability.EXTERNALLY_MANAGED_MEMORY, strategy_for(False)),
        (Capability.EXTERNALLY_MANAGED_MEMORY | Capability.MULTI_AXIS_PACKING, strategy_for(True)),
    ],
)
async def test_capabilities_decide_the_packing(runtime, device, capabilities, packing):
    device.capabilities = capabilities
    await runtime.compile(plus_one())
    assert device.options[0].packing == packing


@pytest.mark.parametrize(("level", "told"), [(27, "FAST_SINGLE_ANSWER"), (28, "LOW_POWER")])
async def test_the_preference_is_passed_from_level_28(open_runtime, level, told):
    await open_runtime(device := FakeDevice(level=level)).compile(
        plus_one(), preference=ExecutionPreference.LOW_POWER
    )
    assert device.options[0].preference.name == told


async def test_an_explicit_list_picks_from_the_runtimes(open_runtime, driver, device):
    runtime = open_runtime(driver, device)
    assert names((await runtime.compile(plus_one(), devices=["cpu"])).plan) == ["cpu"]
    with pytest.raises(BadDataError, match="no device takes"):
        await runtime.compile(three_steps(), devices=[driver])


@pytest.mark.parametrize(
    "options",
    [
        *({"devices": each} for each in ([], "cpu", ["npu"], ["cpu", "cpu"], [FakeDevice()])),
        {"placement": "best"},
        {"preference": 7},
    ],
)
async def test_bad_options(runtime, options):
    with pytest.raises(BadDataError):
        await runtime.compile(plus_one(), **options)


@pytest.mark.parametrize(
    "devices", [[], ["cpu"], FakeDevice(), [FakeDevice()] * 2, [FakeDevice(), FakeDevice()]]
)
def test_bad_device_lists(devices):
    with pytest.raises(BadDataError):
        Runtime(devices)


async def test_a_builder_is_not_yet_a_model(runtime):
    with pytest.raises(BadDataError, match=r"build\(\), a path or bytes, not ModelBuilder"):
        await runtime.compile(ModelBuilder())


async def test_a_missing_file_is_named(runtime, tmp_path):
    with pytest.raises(Error, match=r"absent\.tflite"):
        await runtime.compile(tmp_path / "absent.tflite")


@pytest.mark.parametrize(
    ("phase", "during"), [("query",) * 2, ("prepare",) * 2, ("submit", "run"), ("run",) * 2]
)
@pytest.mark.parametrize("prompt", [True, False])
async def test_fallback_is_recorded_and_logged(open_runtime, driver, device, caplog, phase, during, prompt):
    driver.fails, driver.stops_promptly = {phase}, prompt
    net = await open_runtime(driver, device).compile(three_steps(), placement="android")
    for result in (await net.run(X), await net.start(X)):
        assert result[0].tolist() == [4, 6, 8]
        assert {(each.device, each.during) for each in result.fallbacks} == {(driver, during)}
    assert f"{phase} broke" in caplog.text
    await net.aclose()
    assert all(step.closed for step in (*driver.steps, *device.steps))


@pytest.mark.parametrize("phase", ["query", "prepare", "submit", "run"])
@pytest.mark.parametrize("strict", [True, False])
async def test_strict_mode_and_explicit_lists_raise(open_runtime, driver, device, phase, strict):
    runtime, driver.fails = open_runtime(driver, device, strict=strict), {phase}
    devices = None if strict else [driver, device]
    with pytest.raises(Error, match=f"driver.*{phase} broke") as caught:
        await (await runtime.compile(three_steps(), devices=devices, placement="android")).run(X)
    assert (caught.value.code, type(caught.value.__cause__)) == (ResultCode.OP_FAILED, RuntimeError)


@pytest.mark.parametrize("phase", ["query", "prepare", "run"])
async def test_fallback_stays_within_the_runtimes_devices(open_runtime, driver, phase):
    driver.fails = {phase}
    other = FakeDevice("other")
    assert (await (await open_runtime(driver, other).compile(plus_one())).run(X)).fallbacks
    assert other.executed
    with pytest.raises(Error, match=f"{phase} broke"):
        await (await open_runtime(driver, FakeDevice("picky", takes={"ABS"})).compile(plus_one())).run(X)


async def test_a_device_that_failed_lately_is_planned_with_only_if_it_is_needed(open_runtime, driver):
    runtime = open_runtime(driver, FakeDevice("other", takes={"ADD", "ABS"}))
    net, driver.fails = await runtime.compile(plus_one()), {"run"}
    assert (await net.run(X)).fallbacks
    driver.fails = set()
    runtime._health.devices[driver].backoff.objection = lambda _: Error("run broke")  # However slow the test.
    assert names((await runtime.compile(plus_one())).plan) == ["other"]
    needing = await runtime.compile(three_steps())
    assert (names(needing.plan)[-1], needing.plan.fallbacks) == ("driver", ())
    assert (await needing.run(X))[0].tolist() == [4, 6, 8]


async def test_after_a_failure_to_prepare_android_uses_the_cpu_alone(open_runtime, driver, device):
    driver.fails = {"prepare"}
    runtime = open_runtime(driver, FakeDevice("other", figure=0.7), device)
    assert names((await runtime.compile(three_steps(), placement="android")).plan) == ["cpu"]
    assert names((await runtime.compile(three_steps())).plan) == ["other"]


async def test_bad_data_is_no_reason_to_fall_back(open_runtime, device):
    model = model_of(lambda b, x: b.gather(x, b.input("at", (1,), "int32"), axis=0))
    net = await open_runtime(FakeDevice(figure=0.5), device).compile(model)
    with pytest.raises(BadDataError, match="GATHER"):
        await net.run(X, 3)
    assert not device.steps


def repeating():
    return model_of(lambda b, x: b.neg(b.tile(x, multiples=b.input("times", (1,), "int32"))))


async def test_sizes_that_only_a_run_knows_cross_steps(open_runtime, device):
    driver = FakeDevice("driver", 29, takes={"TILE"}, figure=0.5)
    net = await open_runtime(driver, device, strict=True).compile(repeating(), placement="android")
    assert names(net.plan) == ["driver", "cpu"]
    assert [(await net.run(X, times))[0].tolist() for times in (1, 2)] == [[-1, -2, -3], [-1, -2, -3] * 2]
    with pytest.raises(Error) as caught:
        await net.run(X, 2, out=X.copy())
    assert caught.value.code is ResultCode.OUTPUT_INSUFFICIENT_SIZE


async def test_unknown_and_zero_sizes_need_level_29(open_runtime, device):
    runtime = open_runtime(old := FakeDevice("old", 28, figure=0.5), device)
    graph = plus_one((None,)).graph
    vector = graph.tensors[0]  # Declaring the output's rank keeps the operation itself at level 27.
    declared = Model(replace(graph, tensors=(*graph.tensors[:-1], vector)))
    with pytest.raises(Error, match="unknown, which needs feature level 29"):
        await runtime.compile(declared, placement="android", devices=[old, device])
    net = await runtime.compile(three_steps((None,)), placement="android", shapes=[(3,)])
    result = await net.run(floats())
    assert (result[0].shape, len(result.fallbacks), old.executed) == ((0,), 2, [])


def test_planning_alone_prepares_nothing(driver, device):
    devices, preference = [driver, device], ExecutionPreference.FAST_SINGLE_ANSWER
    options = CompileOptions(
        devices, "android", preference, may_fall_back=True, health=HealthMonitor(devices, None)
    )
    plan = plan_graph("model", three_steps().graph, options)
    assert names(plan) == ["driver", "cpu", "driver"]
    assert [step.preference.padding for step in plan.steps] == [1, 64, 1]
    assert [plan.main.boundaries[step.outputs[0]].preference.padding for step in plan.steps] == [64, 64, 1]
    assert not driver.steps + device.steps
