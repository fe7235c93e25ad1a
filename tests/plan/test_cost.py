import itertools

import numpy as np
import pytest

from nnsched import ExecutionPreference
from nnsched.devices.interface import Performance
from tests.fakes import FakeDevice, doubling_until, model_of, names, plus_one, three_steps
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


@pytest.mark.parametrize("seed", range(10))
def test_it_beats_each_single_device_in_any_order(seed):
    rng = np.random.default_rng(seed)
    devices = [
        FakeDevice(
            name,
            takes=takes,
            figure=rng.uniform(0.05, 2),
            launch_seconds=rng.uniform(0, 30e-6),
            transfer_seconds_per_byte=rng.uniform(0, 1e-11),
        )
        for name, takes in [("a", {"ADD", "MUL"}), ("b", None), ("cpu", None)]
    ]
    model = three_steps((int(10 ** rng.uniform(4, 7)),))
    plans = [plan_of(model, list(order), "cost") for order in itertools.permutations(devices)]
    assert len({tuple(names(plan)) for plan in plans}) == 1
    alone = [plan_of(model, [device], "cost").predicted_seconds for device in devices[1:]]
    assert plans[0].predicted_seconds <= min(alone)
