"""Each capability changes what the runtime does. test_compilation.py has the two on packing."""

import numpy as np
import pytest

from nnsched import BadDataError, CancelledError, Fence, Priority, Runtime
from nnsched.devices import Capability, SimulatedDevice
from nnsched.devices.blocking import WorkQueue
from nnsched.devices.capabilities import DEFAULT_CAPABILITIES
from tests.fakes import FakeDevice, floats, model_of, names, plus_one, three_steps

X = floats([1, 2, 3])
WEIGHTS, BIAS = floats([1, 0, 1], [0, 2, 0]), floats(10, 20)


def dense(weights=WEIGHTS):
    return model_of(lambda b, x: b.fully_connected(x, weights, BIAS), (1, 3))


def driver_with(capabilities, name="driver", **options):
    device = FakeDevice(name, **{"figure": 0.5, **options})
    device.capabilities = capabilities
    return device


@pytest.mark.parametrize("placement", ["android", "cost"])
@pytest.mark.parametrize(
    ("capabilities", "home"), [(DEFAULT_CAPABILITIES, "driver"), (Capability.NONE, "cpu")]
)
async def test_run_time_weights_need_non_const_weights(open_runtime, device, capabilities, home, placement):
    runtime = open_runtime(driver_with(capabilities), device)
    late = model_of(lambda b, x, y: b.fully_connected(x, y, BIAS), (1, 3), (2, 3))
    net = await runtime.compile(late, placement=placement)
    assert names(net.plan) == [home]
    assert ("its weights at run time, and the device lacks NON_CONST" in str(net.plan.explain())) == (
        home == "cpu"
    )
    assert (await net.run(X, WEIGHTS))[0].tolist() == [[14, 24]]
    assert names((await runtime.compile(dense(), placement=placement)).plan) == ["driver"]


async def test_a_run_time_bias_inside_a_branch_counts_too(open_runtime):
    layer = model_of(lambda b, x, y: b.fully_connected(x, WEIGHTS, y), (1, 3), (2,))
    model = model_of(
        lambda b, x, y: b.if_(b.input("flag", (1,), "bool"), x, y, then_branch=layer, else_branch=layer),
        (1, 3),
        (2,),
    )
    (answer,) = await open_runtime(driver_with(Capability.NONE)).supported_operations(model)
    assert answer.refusals["driver"].startswith("inside it, operation 0 (FULLY_CONNECTED): it gets its bias")


@pytest.mark.parametrize(("capabilities", "at_once"), [(DEFAULT_CAPABILITIES, 3), (Capability.NONE, 1)])
async def test_runs_of_a_step_overlap_only_with_async_execution(open_runtime, capabilities, at_once):
    runtime = open_runtime(driver := driver_with(capabilities))
    net, other = await runtime.compile(plus_one()), await runtime.compile(plus_one())
    driver.go.clear()
    runs = [net.start(floats(at, 0, 0)) for at in range(3)]
    assert len(driver.submitted) == at_once
    runs.append(other.start(floats(3, 0, 0)))
    assert len(driver.submitted) == at_once + 1
    driver.go.set()
    assert [(await run)[0][0] for run in runs] == [1, 2, 3, 4]


async def test_serialised_runs_keep_their_priorities_fences_and_cancellation(open_runtime):
    driver = driver_with(Capability.NONE)
    driver.queue = WorkQueue("driver", threads=4)
    net = await open_runtime(driver).compile(plus_one())
    driver.go.clear()
    fenced = net.start(floats(0, 0, 0), after=[gate := Fence()])
    never = net.start(floats(9, 0, 0), after=[Fence()])
    levels = [Priority.MEDIUM, Priority.LOW, Priority.MEDIUM, Priority.HIGH]
    first, low, dropped, high = (net.start(floats(at, 0, 0), priority=p) for at, p in enumerate(levels, 1))
    for each in (dropped, never):
        each.cancel()
        with pytest.raises(CancelledError):
            await each
    order, execute = [], driver.steps[0].execute
    driver.steps[0].execute = lambda request: (order.append(request.inputs[0].array[0]), execute(request))
    driver.go.set()
    for each in (first, high, low):
        await each
    gate.signal()
    await fenced
    assert order == [4, 2, 0]


async def test_a_serialised_run_can_be_promoted_in_its_devices_queue(open_runtime):
    runtime = open_runtime(driver := driver_with(Capability.NONE))
    busy, low, medium = [await runtime.compile(plus_one((size,))) for size in (1, 2, 3)]
    driver.go.clear()
    runs = [busy.start(floats(0))]
    await driver.entered
    runs += [low.start(floats(0, 0), after=[gate := Fence()], priority=Priority.LOW), medium.start(X[0])]
    gate.signal()
    runs.append(low.start(runs[1].outputs[0], priority=Priority.HIGH))
    driver.go.set()
    for run in runs:
        await run
    assert [request.inputs[0].array.size for request in driver.executed[:2]] == [1, 2]


@pytest.mark.parametrize("phase", ["submit", "run"])
async def test_a_serialised_run_that_fails_gives_up_its_turn(open_runtime, phase):
    net = await open_runtime(driver := driver_with(Capability.NONE)).compile(plus_one())
    driver.fails = {phase}
    with pytest.raises(Exception, match=f"{phase} broke"):
        await net.run(X[0])
    driver.fails = set()
    assert (await net.run(X[0]))[0].tolist() == [2, 3, 4]


async def test_a_protected_runtime_keeps_models_and_data_from_other_devices(open_runtime, device):
    secure = driver_with(Capability.PROTECTED_CONTENT_ALLOCATION, "secure", figure=2, takes={"ADD"})
    assert names((await open_runtime(secure, FakeDevice("cpu")).compile(plus_one())).plan) == ["cpu"]
    runtime = open_runtime(secure, device, protected=True)
    net = await runtime.compile(plus_one())
    assert names(net.plan) == ["secure"]
    for model, devices in ((three_steps(), None), (plus_one(), ["cpu"])):
        with pytest.raises(BadDataError, match=r"cpu: .* lacks PROTECTED_CONTENT_ALLOCATION.*\)$"):
            await runtime.compile(model, devices=devices)
    secure.fails = {"run"}
    with pytest.raises(Exception, match="run broke"):
        await net.run(X[0])
    assert not device.shown + device.steps
    with pytest.raises(BadDataError, match="needs a device with PROTECTED_CONTENT_ALLOCATION"):
        Runtime([FakeDevice()], protected=True)


@pytest.mark.parametrize("prompt", [True, False])
async def test_weights_come_with_each_request_as_constant_tensors_as_inputs(open_runtime, prompt):
    options = {"prompt": prompt, "transfer_seconds_per_byte": 1.0}
    plain = driver_with(DEFAULT_CAPABILITIES, "plain", **options)
    fed = driver_with(Capability.CONSTANT_TENSORS_AS_INPUTS, "fed", **options)
    runtime = open_runtime(plain, fed)
    nets = [await runtime.compile(dense(), devices=[each]) for each in (plain, fed)]
    for net in nets * 2:
        assert (await net.run(X))[0].tolist() == [[14, 24]]
    assert [len(each.executed[-1].inputs) for each in (plain, fed)] == [1, 3]
    assert all(tensor.value is None for tensor in fed.steps[0].graph.tensors)
    given = [slot.array for slot in fed.executed[-1].inputs[1:]]
    assert [each.tolist() for each in given] == [WEIGHTS.tolist(), BIAS.tolist()]
    assert all(each.ctypes.data % 64 == 0 and not each.flags.writeable for each in given)
    extra = nets[1].plan.predicted_seconds - nets[0].plan.predicted_seconds
    assert extra == pytest.approx(WEIGHTS.nbytes + BIAS.nbytes)


@pytest.mark.parametrize(
    ("profile", "late"), [("armnn-ref", True), ("armnn-neon", False), ("armnn-cl", False)]
)
async def test_arm_nns_backends_run_layers(open_runtime, profile, late):
    runtime = open_runtime(SimulatedDevice(profile))
    assert (await (await runtime.compile(dense())).run(X))[0].tolist() == [[14, 24]]
    model = model_of(lambda b, x, y: b.pow(b.fully_connected(x, y, BIAS), np.float32([2])), (1, 3), (2, 3))
    assert [each.supported for each in await runtime.supported_operations(model)] == [late, False]


@pytest.mark.parametrize(("imports", "moved"), [("true", 0), ("false", 24)])
async def test_pre_imported_buffers_need_no_transfer(open_runtime, tmp_path, imports, moved):
    (path := tmp_path / "npu.toml").write_text(
        f"feature_level = 31\ncapabilities.pre_import_io_tensors = {imports}"
    )
    net = await open_runtime(npu := SimulatedDevice(path)).compile(plus_one())
    buffers = net.allocate()
    assert (await net.run(*buffers.inputs, out=buffers.outputs))[0].tolist() == [1, 1, 1]
    assert npu.transferred_bytes == moved
    await net.run(X[0])
    assert npu.transferred_bytes == moved + 24


async def test_a_device_imports_only_its_own_buffers_and_may_fail_to(open_runtime, device, caplog):
    driver, seen = driver_with(Capability.PRE_IMPORT_IO_TENSORS, takes={"ADD"}), []
    driver.import_buffer = device.import_buffer = lambda buffer: (seen.append(buffer), 1 / 0)
    net = await open_runtime(driver, device).compile(three_steps(), placement="android")
    buffers = net.allocate()
    assert list(map(id, seen)) == [id(buffers.inputs[0])]
    assert "driver failed to import tensor 'x'" in caplog.text
    assert (await net.run(*buffers.inputs))[0].tolist() == [2, 2, 2]
