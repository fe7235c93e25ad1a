import itertools
import re
import time
from dataclasses import replace

import numpy as np
import pytest

from nnsched import ExecutionPreference, Model, Runtime
from nnsched.core.fence import all_of
from nnsched.devices import SimulatedDevice
from nnsched.devices.cost.work import nominal_rates
from nnsched.devices.interface import Performance
from nnsched.devices.simulated import step as simulated_step
from nnsched.model.delegate import delegated
from tests.fakes import PATIENCE, FakeDevice, doubling_until, model_of, names, plus_one, three_steps
from tests.plan.exhaustive import cost_of, least_cost, random_devices, random_model
from tests.plan.plans import plan_of

LARGE = (1000, 1000)


def accelerator(name="npu", **options):
    return FakeDevice(name, **{"figure": 0.1, "launch_seconds": 20e-6} | options)


def test_a_launch_pays_only_for_enough_work():
    devices = [accelerator(), FakeDevice("cpu")]
    assert names(plan_of(plus_one(), devices, "cost")) == ["cpu"]
    assert names(plan_of(plus_one(LARGE), devices, "cost")) == ["npu"]


def test_transfers_count():
    plan = plan_of(plus_one(LARGE), [accelerator(transfer_seconds_per_byte=1e-9), FakeDevice("cpu")], "cost")
    assert names(plan) == ["cpu"]
    assert "launches and transfers" in next(iter(plan.choices.values())).rejections[0].reason


@pytest.mark.parametrize(("layers", "home"), [(1, "cpu"), (40, "remote")])
def test_a_device_across_a_network_gets_only_work_that_repays_the_trip(layers, home):
    remote = accelerator("remote", launch_seconds=2e-3, transfer_seconds_per_byte=1 / 100e6)
    model = model_of(lambda b, x: dense(b, x, layers), (512, 256))
    plan = plan_of(model, [remote, FakeDevice("cpu")], "cost")
    assert names(plan) == [home]
    assert plan.steps[0].transfer_seconds == pytest.approx(2 * 512 * 256 * 4 / 100e6 * (home == "remote"))


@pytest.mark.parametrize(
    ("keeps", "level", "returned", "tensors"),
    [
        (True, 30, False, [2, 2]),
        (False, 30, False, [3, 3]),
        (True, 29, False, [3, 3]),
        (True, 30, True, [3, 3]),
    ],
)
def test_a_temporary_that_stays_on_its_device_is_not_transferred(keeps, level, returned, tensors):
    def model(b, x):
        stays = b.add(x, 1)
        result = b.add(stays, b.abs(b.add(stays, 2)))
        return (result, stays) if returned else result

    gpu = accelerator(level=level, takes={"ADD"})
    gpu.keeps_tensors = keeps
    plan = plan_of(model_of(model, (25,)), [gpu, FakeDevice("cpu")])
    assert [step.transfer_bytes // 100 for step in plan.steps[::2]] == tensors


def test_keeping_tensors_makes_a_second_step_worth_it():
    def model(b, x, y):
        large = dense(b, x, 8)
        return b.mean(b.add(large, b.abs(b.mean(large, axes=(0,)))), axes=(0,)), b.abs(y)

    for keeps, last in ((False, "cpu"), (True, "npu")):
        gpu = accelerator(takes={"FULLY_CONNECTED", "ADD", "MEAN"}, transfer_seconds_per_byte=1e-9)
        gpu.keeps_tensors = keeps
        plan = plan_of(model_of(model, (2048, 128), (1,)), [gpu, FakeDevice("cpu")], "cost")
        assert [each.device.name for op, each in plan.choices.items() if op.kind == "ADD"] == [last]


def test_reasons_give_no_time_as_zero():
    model = model_of(lambda b, x: b.reshape(b.relu(dense(b, x)), shape=(2,)), (1, 2))
    plan = plan_of(model, [accelerator(figure=0.01), FakeDevice("cpu")], "cost")
    reasons = [each.reason for choice in plan.choices.values() for each in choice.rejections]
    times = [float(time) for time in re.findall(r"([\d.]+) µs", " ".join(reasons))]
    assert 0 < min(times) < 0.05
    assert "it would take as long" in reasons


def test_a_graph_that_alternates_stays_whole_where_android_cuts_it_up():
    def alternate(b, x):
        for _ in range(8):
            x = b.abs(b.add(x, 1))
        return x

    model, devices = model_of(alternate, (100,)), [accelerator(takes={"ADD"}), FakeDevice("cpu")]
    assert len(plan_of(model, devices).steps) == 16
    assert names(plan_of(model, devices, "cost")) == ["cpu"]


def test_only_the_part_that_pays_moves():
    def model(b, x, y):
        small = b.abs(b.add(b.abs(y), 1))
        return b.abs(b.add(b.add(x, small), 1))

    devices = [accelerator(takes={"ADD"}), FakeDevice("cpu")]
    plan = plan_of(model_of(model, LARGE, (1,)), devices, "cost")
    assert [(step.device.name, len(step.operations)) for step in plan.steps] == [
        ("cpu", 3),
        ("npu", 2),
        ("cpu", 1),
    ]


def test_low_power_goes_by_the_power_figure():
    devices = [accelerator(figure=Performance(time=2, power=0.1)), FakeDevice("cpu")]
    assert names(plan_of(plus_one(LARGE), devices, "cost")) == ["cpu"]
    assert names(plan_of(plus_one(LARGE), devices, "cost", ExecutionPreference.LOW_POWER)) == ["npu"]


def test_an_old_driver_gets_no_output_of_unknown_size():
    devices = [FakeDevice("old", 28, figure=0.1), FakeDevice("cpu")]
    assert names(plan_of(plus_one((None,)), devices, "cost")) == ["cpu"]


def test_control_flow_that_no_device_takes_is_interpreted():
    assert names(plan_of(doubling_until(100), [FakeDevice("old", 29)], "cost")) == ["old", "old"]


def dense(b, x, layers=1):
    for _ in range(layers):
        x = b.fully_connected(x, np.full((x.shape[1], x.shape[1]), 0.01, np.float32))
    return x


def twins(**options):
    return [
        FakeDevice(name, launch_seconds=5e-6, transfer_seconds_per_byte=1e-11, **options) for name in "ab"
    ]


@pytest.mark.parametrize(("layers", "forks"), [(1, 1), (30, 1), (3, 50)])
def test_equal_branches_overlap(layers, forks):
    def model(b, x):
        for _ in range(forks):
            stem = b.abs(x)
            x = b.mul(dense(b, stem, layers), dense(b, stem, layers))
        return x

    one_branch = model_of(lambda b, x: dense(b, x, layers * forks), (2048, 128))
    plan = plan_of(model_of(model, (2048, 128)), twins(), "cost")
    assert plan.predicted_seconds < 1.2 * plan_of(one_branch, twins(), "cost").predicted_seconds


def test_steps_that_overlap_run_at_once_and_give_the_right_result():
    model = model_of(lambda b, x: b.sub(dense(b, x), dense(b, b.neg(x))), (512, 64))
    first, second = devices = twins()
    first.go.clear()
    second.go.clear()
    with Runtime(devices) as runtime:
        execution = runtime.compile_sync(model).start(np.ones((512, 64), np.float32))
        all_of([first.entered, second.entered]).wait_sync(PATIENCE)
        first.go.set()
        second.go.set()
        np.testing.assert_allclose(execution.wait_sync()[0], 1.28, rtol=1e-5)


@pytest.mark.parametrize("layers", [12, 450])
def test_sustained_speed_makes_a_pipeline_of_equal_stages(layers):
    model, devices = model_of(lambda b, x: dense(b, x, layers), (512, 64)), [*twins(), FakeDevice("c")]
    assert len(plan_of(model, devices, "cost").steps) == 1
    plan = plan_of(model, devices, "cost", ExecutionPreference.SUSTAINED_SPEED)
    busy = [sum(step.predicted_seconds for step in plan.steps if step.device is each) for each in devices]
    assert max(busy) < 0.35 * plan.predicted_seconds


def test_a_step_tells_when_it_runs_and_what_it_moves():
    devices = [accelerator(takes={"ADD", "MUL"}, transfer_seconds_per_byte=1e-9), FakeDevice("cpu")]
    plan = plan_of(three_steps((1000,)), devices)
    ends = list(itertools.accumulate(step.predicted_seconds for step in plan.steps))
    assert [*(step.predicted_start for step in plan.steps), plan.predicted_seconds] == [0, *ends]
    assert [step.transfer_bytes for step in plan.steps] == [8000] * 3
    assert [step.transfer_seconds for step in plan.steps] == pytest.approx([8e-6, 0, 8e-6])


def test_what_was_measured_counts_before_what_is_claimed():
    npu, cpu = devices = [accelerator(), FakeDevice("cpu")]
    measured = {npu: replace(npu.costs, rates=nominal_rates(1e9)), cpu: cpu.costs}
    assert names(plan_of(plus_one(LARGE), devices, "cost", measured=measured)) == ["cpu"]
    assert names(plan_of(plus_one(LARGE), devices, "android", measured=measured)) == ["npu"]


def judged(plan, preference):
    return cost_of(plan.main.graph, [(step.device, step.operations) for step in plan.steps], preference)


@pytest.mark.parametrize("preference", ExecutionPreference, ids=lambda each: each.name)
@pytest.mark.parametrize("seed", range(15))
def test_it_is_within_5_percent_of_an_exhaustive_search(seed, preference):
    rng = np.random.default_rng(seed)
    model, devices = random_model(rng, 6), random_devices(rng)
    plan = plan_of(model, devices, "cost", preference)
    assert 1 - 1e-9 <= judged(plan, preference) / least_cost(plan.main.graph, devices, preference) <= 1.05
    assert plan.predicted_seconds == pytest.approx(judged(plan, ExecutionPreference.FAST_SINGLE_ANSWER))


@pytest.mark.parametrize("preference", ExecutionPreference, ids=lambda each: each.name)
@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_it_is_the_same_and_no_worse_than_android_or_one_device(seed, preference):
    rng = np.random.default_rng(seed)
    model, devices = random_model(rng, 25), random_devices(rng)
    orders = [list(order) for order in itertools.permutations(devices)]
    plans = [plan_of(model, order, "cost", preference) for order in orders]
    outlines = [
        [(step.device, [each.origin for each in step.operations]) for step in plan.steps] for plan in plans
    ]
    assert all(outline == outlines[0] for outline in outlines)
    kinds = {operation.kind for operation in model.graph.operations}
    alone = [[device] for device in devices if kinds <= (device.takes or kinds)]
    rivals = [plan_of(model, listed, "android", preference) for listed in (*orders, *alone)]
    assert judged(plans[0], preference) <= min(judged(plan, preference) for plan in rivals) * (1 + 1e-9)


def test_a_simulated_device_takes_the_predicted_time(tmp_path, monkeypatch):
    held, profile = [], tmp_path / "slow.toml"
    monkeypatch.setattr(simulated_step, "_hold", lambda _, until: held.append(until))
    profile.write_text("feature_level = 29\ntransfer_bytes_per_second = 9\ncpu_multiply_adds_per_second = 5")
    model = model_of(lambda b, x: b.hard_swish(b.tanh(dense(b, x))), (4, 16))
    with Runtime([SimulatedDevice(profile)]) as runtime:
        net, before = runtime.compile_sync(Model(delegated(model.graph))), time.monotonic()
        net.run_sync(np.ones((4, 16), np.float32))
    assert before <= held[0] - net.plan.predicted_seconds <= time.monotonic()
