from dataclasses import replace

import numpy as np
import pytest

import nnsched
from nnsched import ModelBuilder, Runtime
from nnsched.devices import CpuDevice, SimulatedDevice
from nnsched.model.delegate import delegated
from nnsched.ops.reference import run_graph
from tests.data import data_path
from tests.fakes import FakeDevice, model_of, names
from tests.plan.plans import plan_of
from tests.test_real_models import CAT, fed

SIGNED = {"scale": 0.05, "zero_point": -7}
EVERY_BYTE = np.arange(-128, 128, dtype=np.int8).reshape(1, 8, 8, 4)


def as_tflite(model):
    return replace(model, graph=delegated(model.graph))


def signed_model(function, shape=EVERY_BYTE.shape):
    b = ModelBuilder()
    return b.build(function(b, b.input("x", shape, "qint8", **SIGNED)))


def convolution(b, x, scale=0.01):
    real = np.random.default_rng(0).uniform(-1, 1, (3, 3, 3, 4))
    weights = b.constant(real, "qchannel8" if np.ndim(scale) else "qint8", scale=scale)
    bias = b.constant(np.int32([5, -9, 70]), "int32", scale=0 if np.ndim(scale) else 0.05 * scale)
    return b.conv_2d(x, weights, bias, padding="same", scale=0.3, zero_point=11)


def per_channel(b, x):
    return convolution(b, x, [0.01, 0.02, 0.03])


def driver(level=29, **options):
    return FakeDevice("old", level, figure=0.5, **options)


def run(model, devices, *inputs):
    with Runtime(devices, strict=True) as runtime:
        net = runtime.compile_sync(as_tflite(model), placement="android")
        return net.plan, net.run_sync(*inputs)[0]


@pytest.mark.parametrize("prompt", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        convolution,
        per_channel,
        lambda b, x: b.pad_v2(x, paddings=((0, 0), (1, 0), (0, 2), (0, 0)), pad_value=-100),
        lambda b, x: b.select(b.less(x, b.constant([0.5], "qint8", **SIGNED)), x, b.relu1(x)),
        lambda b, x: b.softmax(x, scale=1 / 256, zero_point=-128),
        lambda b, x: b.argmax(x, axis=1),
    ],
)
def test_the_unsigned_form_gives_the_same_bytes(function, prompt):
    model, given = signed_model(function), EVERY_BYTE.copy()
    plan, result = run(model, [old := driver(prompt=prompt)], given)
    np.testing.assert_array_equal(result, run_graph(model.graph, [EVERY_BYTE])[0], strict=True)
    np.testing.assert_array_equal(given, EVERY_BYTE)
    assert old.executed[0].inputs[0].array.dtype == np.uint8
    assert all("in unsigned 8-bit" in choice.reason for choice in plan.choices.values())


def test_tensors_between_steps_stay_signed():
    def shared(b, x):
        y = per_channel(b, x)
        return b.add(y, b.split(y, axis=3, num_splits=3)[0], scale=0.6)

    model = signed_model(shared)
    plan, result = run(model, [driver(), FakeDevice("cpu")], EVERY_BYTE)
    assert names(plan) == ["old", "cpu", "old"]
    np.testing.assert_array_equal(result, run_graph(model.graph, [EVERY_BYTE])[0], strict=True)


def test_other_shapes_run_and_a_stand_in_gets_the_signed_form():
    model, old, cpu = signed_model(per_channel, (None, 8, 8, 4)), driver(), FakeDevice("cpu")
    batch = np.concatenate([EVERY_BYTE, ~EVERY_BYTE])
    with Runtime([old, cpu]) as runtime:
        net = runtime.compile_sync(as_tflite(model), shapes=[EVERY_BYTE.shape], placement="android")
        (first,) = net.run_sync(batch)
        old.fails.add("run")
        (second,) = net.run_sync(batch)
    assert cpu.executed[0].inputs[0].array.dtype == np.int8
    for result in first, second:
        np.testing.assert_array_equal(result, run_graph(model.graph, [batch])[0], strict=True)


def test_per_channel_weights_still_need_level_29():
    plan = plan_of(as_tflite(signed_model(per_channel)), [driver(28), FakeDevice("cpu")])
    ((rejection,),) = (choice.rejections for choice in plan.choices.values())
    assert rejection.reason.startswith("it needs feature level 29")
    assert "in unsigned 8-bit" in rejection.reason


def test_only_old_drivers_and_tflite_files_get_the_forms():
    model = signed_model(lambda b, x: b.hard_swish(x))
    assert names(plan_of(model, [driver(), FakeDevice("cpu")])) == ["cpu"]
    (choice,) = plan_of(as_tflite(model), [new := driver(30)]).choices.values()
    assert [each.kind for each in new.steps[0].graph.operations] == ["HARD_SWISH"]
    assert "delegate" not in choice.reason


def test_hard_swish_is_expanded_for_the_oldest_driver():
    x = np.linspace(-8, 8, 65, dtype=np.float32)
    plan, result = run(model_of(lambda b, x: b.hard_swish(x), x.shape), [old := driver(27)], x)
    np.testing.assert_allclose(result, x * np.clip(x + 3, 0, 6) / 6, atol=1e-6)
    (operation,) = plan.steps[0].operations
    parts = [(each.kind, each.origin) for each in old.steps[0].graph.operations]
    assert parts == [(kind, operation.origin) for kind in ("MUL", "MUL", "MUL", "ADD")]
    assert "as three MULs and an ADD" in plan.choices[operation].reason


@pytest.mark.parametrize(
    ("scale", "zero_point"), [(0.05, -7), (0.2, 0), (0.01, 40), (0.03, -128), (0.04, 127)]
)
def test_a_quantised_hard_swish_is_within_one_step(scale, zero_point):
    b = ModelBuilder()
    model = b.build(b.hard_swish(b.input("x", EVERY_BYTE.shape, "qint8", scale=scale, zero_point=zero_point)))
    _, result = run(model, [driver(27)], EVERY_BYTE)
    assert np.abs(result.astype(int) - run_graph(model.graph, [EVERY_BYTE])[0]).max() <= 1


def test_a_driver_must_take_all_of_an_expansion():
    model = as_tflite(model_of(lambda b, x: b.hard_swish(x)))
    with pytest.raises(nnsched.Error, match=r"operation 0 \(HARD_SWISH\) \(old: not on its list"):
        plan_of(model, [driver(takes={"MUL"})])


@pytest.mark.parametrize("partitions", [3, 4])
def test_more_than_three_partitions_give_a_warning(partitions):
    def alternate(b, x):
        for _ in range(partitions):
            x = b.abs(b.add(x, 1))
        return x

    model, devices = model_of(alternate), [driver(27), FakeDevice("cpu")]
    warnings = plan_of(as_tflite(model), devices).warnings
    assert [each.split(";")[0] for each in warnings] == ["old has 4 partitions"] * (partitions > 3)
    assert not plan_of(model, devices).warnings


@pytest.mark.parametrize("placement", ["cost", "android"])
def test_a_signed_mobilenet_runs_its_convolutions_on_hidl_1_2(placement):
    model = nnsched.load(data_path("models", "mobilenet_v2_int8.tflite"))
    with Runtime([SimulatedDevice("hidl-1.2"), CpuDevice()], strict=True) as runtime:
        net = runtime.compile_sync(model, placement=placement)
        assert net.run_sync(fed("mobilenet_v2_int8", CAT))[0].argmax() == 286
    convolutions = [each for each in net.plan.main.graph.operations if "CONV" in each.kind]
    *body, classifier = (net.plan.choices[each].device.name for each in convolutions)
    assert set(body) == {"hidl-1.2"}
    # It follows a MEAN that NNAPI cannot express, and is too small to repay a second launch.
    assert classifier == {"android": "hidl-1.2", "cost": "cpu"}[placement]


def test_a_converted_step_is_timed():
    with Runtime([SimulatedDevice("hidl-1.2")]) as runtime:
        net = runtime.compile_sync(as_tflite(signed_model(per_channel)))
        assert net.run_sync(EVERY_BYTE, timing=True).timing.on_hardware is not None
