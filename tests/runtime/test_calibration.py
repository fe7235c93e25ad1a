from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from nnsched import Error, Fence
from nnsched.core.errors import CancelledError
from nnsched.core.fence import all_of
from nnsched.devices.cost.prediction import compute_seconds, weighted_amounts
from nnsched.devices.cost.work import Work, nominal_rates
from nnsched.devices.interface import Costs, PreparedStep
from nnsched.runtime.compile import calibration
from nnsched.runtime.compile.calibration import calibrate
from nnsched.runtime.compile.probes import work_probes
from tests.fakes import FakeDevice, model_of, names
from tests.plan.plans import plan_of


class Clockwork(FakeDevice):
    """Computes nothing. Each run moves a clock on by what its true costs give."""

    def __init__(self, clock, truth, name="npu", **options):
        super().__init__(name, **options)
        self.clock, self.truth, self.outcome = clock, truth, lambda: all_of(())

    def prepare(self, graph, options):
        self.steps.append(step := ClockworkStep(self, graph))
        return step


class ClockworkStep(PreparedStep):
    closed = False

    def __init__(self, device, graph):
        self.device, truth = device, device.truth
        moved = sum(type_.nbytes for type_ in graph.types((*graph.inputs, *graph.outputs)))
        self.seconds = truth.launch_seconds + moved * truth.transfer_seconds_per_byte
        self.seconds += compute_seconds(graph, truth)

    def submit(self, request, wait_for):
        self.device.clock.now += self.seconds
        return self.device.outcome()

    def close(self):
        self.closed = True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(calibration, "time", clock)
    return clock


def unseen_model():
    def layers(b, x):
        x = b.conv_2d(x, np.ones((80, 5, 5, 24), np.float32), padding="same", stride=2)
        x = b.tanh(b.depthwise_conv_2d(x, np.ones((1, 7, 7, 80), np.float32), padding="same"))
        return b.softmax(b.max_pool_2d(x, filter=2, stride=2, padding="valid"))

    return model_of(layers, (1, 60, 60, 24))


def test_the_probes_tell_all_classes_of_work_apart():
    amounts = [weighted_amounts(probe, Costs()) for probe in work_probes()]
    table = np.array([[each.get(work, 0) for work in Work] for each in amounts])
    assert np.linalg.matrix_rank(table / table.max(axis=0)) == len(Work)


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_a_devices_true_costs(clock, seed):
    rng = np.random.default_rng(seed)
    rates = {work: rate * 3 ** rng.uniform(-1, 1) for work, rate in nominal_rates(5e9).items()}
    truth = Costs(launch_seconds=3e-4, transfer_seconds_per_byte=1e-9, rates=rates)
    device = Clockwork(clock, truth)
    found, graph = calibrate([device])[device], unseen_model().graph
    assert (found.launch_seconds, found.transfer_seconds_per_byte) == pytest.approx((3e-4, 1e-9), rel=0.02)
    assert compute_seconds(graph, found) == pytest.approx(compute_seconds(graph, truth), rel=0.1)
    assert all(step.closed for step in device.steps)


@pytest.mark.parametrize(("figure", "level"), [(0.1, 31), (0, 31), (0.1, 27)])
def test_a_device_that_overstates_its_speed_loses_the_work(clock, figure, level):
    honest = Costs(launch_seconds=1e-4)
    liar = Clockwork(clock, replace(honest, rates=nominal_rates(5e9)), figure=figure, level=level)
    devices = [liar, Clockwork(clock, honest, "cpu")]
    assert "npu" in names(plan_of(unseen_model(), devices, "cost"))
    assert names(plan_of(unseen_model(), devices, "cost", measured=calibrate(devices))) == ["cpu"]


def test_a_device_that_takes_no_probe_is_believed(clock):
    device = Clockwork(clock, Costs(), takes={"LSTM"}, figure=0.2, launch_seconds=1e-3)
    assert calibrate([device]) == {device: device.costs}


def test_stopping_leaves_a_hung_device_and_frees_its_steps_when_it_returns(clock):
    def hang():
        stop.fail(CancelledError("enough"))
        return run

    device, stop, run = Clockwork(clock, Costs()), Fence(), Fence()
    device.outcome = hang
    with pytest.raises(Error, match="device npu failed to calibrate: enough"):
        calibrate([device], stop)
    assert not any(step.closed for step in device.steps)
    run.signal()
    assert all(step.closed for step in device.steps)
