import time

import numpy as np
import pytest

from nnsched.core.errors import CancelledError, DeadlineError, Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.devices import Faults, PrepareOptions, Request, SimulatedDevice, Slot, When
from nnsched.devices.simulated import step as simulated_step
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.shared import SharedMemory
from nnsched.model.builder import ModelBuilder


def graph_of(function, shape=(4,), dtype="float32", **quantization):
    b = ModelBuilder()
    return b.build(function(b, b.input("x", shape, dtype, **quantization))).graph


DOUBLE = graph_of(lambda b, x: b.add(x, x))


@pytest.fixture
def opened(tmp_path):
    """Opens a device of a level, with more lines for its profile."""
    devices = []

    def open_device(level, *lines):
        path = tmp_path / "npu.toml"
        path.write_text("\n".join([f"feature_level = {level}", *lines]))
        devices.append(SimulatedDevice(path))
        devices[-1].open()
        return devices[-1]

    yield open_device
    for device in devices:
        device.close()


def buffer(offset=0, count=4):
    array = SharedMemory(4096, 4096).view(offset, 4 * count).view(np.float32)
    array[:] = range(count)
    return array


def request(**options):
    return Request([Slot(buffer())], [Slot(buffer())], **options)


def submit(device, run, wait_for=()):
    return device.prepare(DOUBLE, PrepareOptions()).submit(run, wait_for)


@pytest.mark.parametrize(
    ("graph", "last_without", "first_with"),
    [
        (graph_of(lambda b, x: b.sub(x, x)), "hidl-1.0", "hidl-1.1"),
        (graph_of(lambda b, x: b.add(x, x), dtype="float16"), "hidl-1.1", "hidl-1.2"),
        (graph_of(lambda b, x: b.add(x, x), shape=(None,)), "hidl-1.1", "hidl-1.2"),
        (graph_of(lambda b, x: b.add(x, x), shape=(0, 2)), "hidl-1.1", "hidl-1.2"),
        (graph_of(lambda b, x: b.add(x, x), dtype="int8", scale=1), "hidl-1.2", "hidl-1.3"),
        (graph_of(lambda b, x: b.pack(x, x)), "aidl-1", "aidl-2"),
        (graph_of(lambda b, x: b.reverse(x, axes=0)), "aidl-2", "aidl-3"),
    ],
)
def test_it_lacks_what_its_level_lacks(graph, last_without, first_with):
    older, newer = SimulatedDevice(last_without), SimulatedDevice(first_with)
    assert newer.supports(graph) == [None]
    assert f"needs feature level {newer.feature_level:d}" in older.supports(graph)[0]
    with pytest.raises(Error, match=f"{last_without} cannot run operation 0"):
        older.prepare(graph, PrepareOptions())


def test_no_level_has_the_extensions():
    assert "NNAPI has no such" in SimulatedDevice("aidl-4").supports(graph_of(lambda b, x: b.gelu(x)))[0]


def test_a_profile_restricts_operations_even_inside_a_branch(opened):
    inner = ModelBuilder()
    branch = inner.build(inner.abs(inner.input("x", (4,))))
    graph = graph_of(lambda b, x: b.if_([True], b.neg(b.exp(x)), then_branch=branch, else_branch=branch))
    assert opened(30, "operations = ['exp', 'IF']").supports(graph) == [
        None,
        "its profile leaves out NEG",
        "inside it, operation 0 (ABS): its profile leaves out ABS",
    ]
    assert opened(30, "except_operations = ['EXP']").supports(graph) == [
        "its profile leaves out EXP",
        None,
        None,
    ]


def test_dynamic_and_empty_buffers_need_level_29(opened):
    for inputs, outputs in [(buffer(), None), (buffer(count=0), buffer(count=0))]:
        with pytest.raises(Error, match="needs feature level 29"):
            submit(opened(28), Request([Slot(inputs)], [Slot(outputs)])).wait_sync()
        run = Request([Slot(inputs)], [Slot(outputs)])
        submit(opened(29), run).wait_sync()
        np.testing.assert_array_equal(run.outputs[0].array, 2 * inputs)


def test_fences_need_level_30(opened):
    ready, run = Fence(), request()
    with pytest.raises(Error, match="fence needs feature level 30"):
        submit(opened(29), request(), [ready]).wait_sync()
    done = submit(opened(30), run, [ready])
    run.inputs[0].array[:] = 5
    ready.signal()
    done.wait_sync()
    assert run.outputs[0].array.tolist() == [10] * 4


def test_a_deadline_is_dropped_below_level_30(opened):
    submit(opened(29), request(deadline=0.0)).wait_sync()
    with pytest.raises(DeadlineError):
        submit(opened(30), request(deadline=0.0)).wait_sync()


@pytest.mark.parametrize(("offsets", "copies"), [((0, 256), 0), ((64, 0), 1), ((128, 4), 2)])
def test_a_buffer_that_misses_its_alignment_is_copied(opened, offsets, copies):
    device = opened(31, "memory = { alignment = 256, padding = 32 }")
    step, run = device.prepare(DOUBLE, PrepareOptions()), Request(*([Slot(buffer(at))] for at in offsets))
    step.submit(run, ()).wait_sync()
    assert step.preference == MemoryPreference(256, 32)
    assert (run.outputs[0].array.tolist(), device.misaligned_copies) == ([0, 2, 4, 6], copies)


def test_a_result_is_held_for_launch_transfer_and_compute(opened, monkeypatch):
    held = []
    monkeypatch.setattr(simulated_step, "_hold", lambda _, until: held.append(until))
    rates = "transfer_bytes_per_second = 1", "cpu_multiply_adds_per_second = 0.01"
    device = opened(31, "launch_seconds = 1000", *rates, "performance.float32.time = 0.5")
    before = time.monotonic()
    submit(device, Request([Slot(buffer(count=8))], [Slot()])).wait_sync()
    computing = 0.5 * (4000 + 8 * 8) / 0.01  # An operation and its eight elements, in multiply-adds.
    assert before <= held[0] - (1000 + 64 + computing) <= time.monotonic()


def test_the_hold_ends_at_a_stop_or_a_deadline(opened):
    device, run = opened(30, "launch_seconds = 1000"), request()
    done = submit(device, run)
    with pytest.raises(DeadlineError, match="not signalled"):
        done.wait_sync(0.02)
    run.stop.fail(CancelledError("enough"))
    with pytest.raises(CancelledError):
        done.wait_sync(30)
    with pytest.raises(DeadlineError, match="missed its deadline"):
        submit(device, request(deadline=time.monotonic() + 0.02)).wait_sync(30)


@pytest.mark.parametrize("level", [27, 29, 30, 31])
def test_it_tells_when_a_request_started(opened, level):
    before, run = time.monotonic(), request()
    submit(opened(level), run).wait_sync()
    assert before <= run.started <= time.monotonic()


def outcomes(call, count):
    def fails():
        try:
            call()
        except Error:
            return "x"
        return "."

    return "".join(fails() for _ in range(count))


@pytest.mark.parametrize("phase", ["query", "prepare", "run"])
def test_a_fault_strikes_one_phase_on_schedule(opened, phase):
    device = opened(31, f"faults.fail_{phase} = {{ after = 2, calls = 3 }}")
    assert outcomes(lambda: (device.supports(DOUBLE), submit(device, request()).wait_sync()), 7) == "..xxx.."


def test_chance_follows_the_seed(opened):
    device, seen = opened(31), []
    for seed in (1, 2, 1):
        device.faults = Faults(fail_query=When(probability=0.25), seed=seed)
        seen.append(outcomes(lambda: device.supports(DOUBLE), 200))
    assert seen[0] == seen[2] != seen[1]
    assert 30 < seen[0].count("x") < 70


def test_a_step_does_not_return_from_the_dead(opened):
    device = opened(31, "faults.die = { after = 1, calls = 2 }")
    step = device.prepare(DOUBLE, PrepareOptions())
    assert outcomes(lambda: device.supports(DOUBLE), 3) == "xx."
    with pytest.raises(Error) as caught:
        step.submit(request(), ()).wait_sync()
    assert caught.value.code is ResultCode.DEAD_OBJECT
    submit(device, request()).wait_sync()


def test_a_hang_ignores_a_stop_and_writes_afterwards(opened):
    device, run = opened(31, "faults.hang_run = true"), request()
    assert not device.stops_promptly
    done = submit(device, run)
    while run.started is None:
        time.sleep(0.001)
    run.stop.fail(CancelledError("enough"))
    with pytest.raises(DeadlineError, match="not signalled"):
        done.wait_sync(0.05)
    device.faults = Faults()
    done.wait_sync(30)
    assert run.outputs[0].array.tolist() == [0, 2, 4, 6]


def test_it_can_claim_operations_and_speed_that_it_lacks(opened, monkeypatch):
    held = []
    monkeypatch.setattr(simulated_step, "_hold", lambda _, until: held.append(until - time.monotonic()))
    device = opened(27, "launch_seconds = 1000", "faults = { claim_everything = true, slowdown = 3 }")
    newer = graph_of(lambda b, x: b.abs(x))
    assert device.supports(newer) == [None]
    with pytest.raises(Error, match="cannot run"):
        device.prepare(newer, PrepareOptions())
    submit(device, request()).wait_sync()
    assert (device.costs.launch_seconds, held) == (1000, [pytest.approx(3000, abs=60)])


@pytest.mark.parametrize(
    ("victim", "expected"), [("add", [-1, -4, -7, -10]), (1, [1, 0, -1, -2]), (2, [0, -2, -4, -6])]
)
def test_it_can_corrupt_one_operation(opened, victim, expected):
    device, run = opened(31), request()
    step = device.prepare(graph_of(lambda b, x: b.neg(b.add(x, x))), PrepareOptions())
    device.faults = Faults(corrupt=victim)
    step.submit(run, ()).wait_sync()
    assert run.outputs[0].array.tolist() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("faults = 3", "faults: it must be a table"),
        ("faults.fail_ran = true", "did you mean 'fail_run'"),
        ("faults.die = { afte = 1 }", "die: unknown key 'afte'"),
        ("faults.die = 3", "die must be true, false or say when"),
        ("faults.hang_run.probability = 2", "hang_run: probability must be from 0 to 1"),
        ("faults.corrupt = 'CONV'", "corrupt must be an operation's kind or index"),
        ("faults.slowdown = nan", "slowdown must be"),
    ],
)
def test_bad_faults_are_named(opened, line, message):
    with pytest.raises(Error, match=message):
        opened(31, line)
