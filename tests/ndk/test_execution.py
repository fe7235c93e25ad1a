import ctypes
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnsched.ndk.device import runtime
from tests.ndk.client import (
    FAILED,
    LATE,
    OK,
    SHORT,
    D,
    S,
    ask,
    call,
    do,
    operand,
    output_shape,
    refusal,
    shared,
)
from tests.ndk.models import X, compiled, connect, endless, model_with, ready, suffering, unary

pytestmark = pytest.mark.usefixtures("drivers")

each_side = pytest.mark.parametrize("side", ["Input", "Output"])
ROOM, OTHER_ROOM = np.zeros((2, 64), np.uint8)


@pytest.fixture(params=["buffer", "memory"])
def set_argument(request):
    def from_either(execution, side, index, type_, length):
        if request.param == "buffer":
            room = ROOM if side == "Input" else OTHER_ROOM
            return call(f"Execution_set{side}", execution, index, type_, room, length)
        return call(f"Execution_set{side}FromMemory", execution, index, type_, shared(ROOM)[0], 0, length)

    return from_either


@each_side
def test_an_argument_is_checked_and_is_set_once(side, set_argument):
    execution = ask("Execution_create", compiled())
    bad_types = [operand(5), operand(0), operand(), operand(4, 1), operand(4, type=99)]
    for index, type_, length in [(1, None, 16), (-1, None, 16), *((0, each, 16) for each in bad_types)]:
        assert set_argument(execution, side, index, type_, length) == D
    assert [set_argument(execution, side, 0, None, length) for length in (0, 12, 20, 16, 16)] == [
        D,
        D,
        D,
        OK,
        S,
    ]
    assert set_argument(execution, side, 0, operand(5), 16) == D


@each_side
def test_padding_allows_longer_arguments_if_it_is_enabled_first(side, set_argument):
    execution = ask("Execution_create", compiled())
    do("Execution_enableInputAndOutputPadding", execution, True)
    assert [set_argument(execution, side, 0, None, length) for length in (15, 17)] == [D, OK]
    assert call("Execution_enableInputAndOutputPadding", execution, False) == S


def test_only_an_output_may_have_an_incomplete_shape(set_argument):
    execution = ask("Execution_create", compiled(unary(source=(0, 2), result=())))
    assert [
        set_argument(execution, "Input", 0, each, 16) for each in (None, operand(0, 2), operand(2, 2))
    ] == [D, D, OK]
    assert set_argument(execution, "Output", 0, None, 0) == D
    assert set_argument(execution, "Output", 0, None, 64) == OK
    do("Execution_compute", execution)
    assert output_shape(execution) == (2, 2)


@each_side
def test_a_region_must_lie_within_its_memory(side):
    execution, memory = ask("Execution_create", compiled()), shared(bytes(32))[0]
    codes = [
        call(f"Execution_set{side}FromMemory", execution, 0, None, memory, at, 16)
        for at in (17, 2**64 - 1, 16)
    ]
    assert codes == [D, D, OK]


@pytest.mark.parametrize("device", ["nnapi-reference", "hidl-1.2", "aidl-4"])
def test_arguments_are_borrowed_at_any_address_and_nothing_beside_them_is_written(device):
    execution, room = ask("Execution_create", compiled(None, device)), np.full(40, 7, np.uint8)
    do("Execution_setInput", execution, 0, operand(4, type="TENSOR_QUANT8_ASYMM", scale=2), room[1:], 16)
    do("Execution_setOutput", execution, 0, None, room[19:], 16)
    room[1:17] = X.view(np.uint8)
    do("Execution_compute", execution)
    assert room.tobytes() == b"\7" + X.tobytes() + b"\7\7" + (-X).tobytes() + b"\7" * 5


@pytest.mark.parametrize("reusable", [False, True])
@pytest.mark.parametrize(("shape", "code"), [((2, 2), OK), ((4, 1), SHORT)])
def test_a_result_must_have_the_shape_that_was_declared(reusable, shape, code):
    model = model_with(operand(4), operand(2, type="TENSOR_INT32"), operand(2, 2))
    compilation = compiled(connect(model, [("RESHAPE", [0, 1], [2])], [0, 1], [2]))
    execution, result = ready(compilation, ("setReusable", reusable))
    do("Execution_setInput", execution, 1, None, wanted := np.array(shape, np.int32), wanted.nbytes)
    assert call("Execution_compute", execution) == code
    assert result.any() == (code == OK)


def test_null_omits_an_argument():
    model = model_with(operand(1, 4), operand(0, type="TENSOR_INT32"), operand(4), operand(4))
    execution, result = ready(
        compiled(connect(model, [("SQUEEZE", [0, 1], [2]), ("NEG", [2], [3])], [0, 1], [3, 2]))
    )
    do("Execution_setInput", execution, 1, None, None, 0)
    do("Execution_setOutput", execution, 1, None, None, 0)
    do("Execution_compute", execution)
    assert result.tolist() == (-X).tolist()


def launch(way, compilation, execution):
    """The code of the launch, or else of its event."""
    if way == "compute":
        return call("Execution_compute", execution)
    if way == "burstCompute":
        return call("Execution_burstCompute", execution, ask("Burst_create", compilation))
    event, more = ctypes.c_void_p(), (None, 0, 0) if way.endswith("Dependencies") else ()
    return call(f"Execution_{way}", execution, *more, ctypes.byref(event)) or call("Event_wait", event)


each_way = pytest.mark.parametrize(
    "way", ["compute", "burstCompute", "startCompute", "startComputeWithDependencies"]
)


@each_way
@pytest.mark.parametrize("reusable", [False, True])
def test_only_a_reusable_execution_is_launched_again_and_none_is_changed(way, reusable):
    compilation = compiled(None, "aidl-4")
    execution, result = ready(compilation, *[("setReusable", True)] * reusable)
    assert launch(way, compilation, execution) == OK
    assert result.tolist() == (-X).tolist()
    result[:] = 0
    assert launch(way, compilation, execution) == (OK if reusable else S)
    assert result.any() == reusable
    for name in (
        "enableInputAndOutputPadding",
        "setReusable",
        "setMeasureTiming",
        "setTimeout",
        "setLoopTimeout",
    ):
        assert call(f"Execution_{name}", execution, 1) == S
    for side in ("Input", "Output"):
        assert call(f"Execution_set{side}", execution, 9, None, ROOM, 16) == S
        assert call(f"Execution_set{side}FromMemory", execution, 9, None, shared(X)[0], 0, 16) == S


@each_way
@each_side
def test_an_unset_argument_completes_the_execution(way, side):
    execution = ask("Execution_create", compilation := compiled())
    do(f"Execution_set{side}", execution, 0, None, ROOM, 16)
    assert [launch(way, compilation, execution) for _ in range(2)] == [D, S]
    assert refusal("Execution_getOutputOperandRank", execution, 0) == S


@each_way
@pytest.mark.parametrize("kind", ["buffer", "memory"])
@pytest.mark.parametrize(("offsets", "code"), [((0, 16, 32), OK), ((0, 12, 32), D), ((0, 16, 28), D)])
def test_an_output_may_touch_another_argument_but_not_overlap_it(way, kind, offsets, code, tmp_path):
    model = model_with(operand(4), operand(4), operand(4))
    compilation = compiled(connect(model, [("NEG", [0], [1]), ("ABS", [0], [2])], [0], [1, 2]))
    execution, room = ask("Execution_create", compilation), np.memmap(tmp_path / "room", "u1", "w+", 0, 48)
    room[:16] = X.view(np.uint8)
    with (tmp_path / "room").open("r+b") as file:
        for side, index, at in zip(("Input", "Output", "Output"), (0, 0, 1), offsets, strict=True):
            if kind == "buffer":
                do(f"Execution_set{side}", execution, index, None, room[at:], 16)
            else:
                memory = ask("Memory_createFromFd", 16, mmap.PROT_READ | mmap.PROT_WRITE, file.fileno(), at)
                do(f"Execution_set{side}FromMemory", execution, index, None, memory, 0, 16)
    assert launch(way, compilation, execution) == code
    assert room.view(np.float32).tolist() == [*X, *([*-X, *abs(X)] if code == OK else [0] * 8)]


def test_an_output_may_lie_in_the_padding_of_an_input():
    execution, room = ask("Execution_create", compiled()), np.tile(X, 2)
    do("Execution_enableInputAndOutputPadding", execution, True)
    do("Execution_setInput", execution, 0, None, room, 32)
    do("Execution_setOutput", execution, 0, None, room[4:], 16)
    do("Execution_compute", execution)
    assert room.tolist() == [*X, *-X]


@each_way
def test_a_loop_stops_at_its_timeout_even_at_zero(way):
    compilation = compiled(endless())
    assert launch(way, compilation, ready(compilation, ("setLoopTimeout", 0))[0]) == LATE


def test_a_loop_timeout_is_clamped():
    assert call("Execution_compute", ready(compiled(), ("setLoopTimeout", 2**64 - 1))[0]) == OK


@each_way
@pytest.mark.parametrize(
    ("device", "timeouts", "code"), [("aidl-4", [1], LATE), ("aidl-4", [1, 0], OK), ("hidl-1.2", [1], OK)]
)
def test_a_timeout_counts_from_level_30_until_it_is_cleared(way, device, timeouts, code):
    compilation = compiled(None, device)
    assert (
        launch(way, compilation, ready(compilation, *(("setTimeout", each) for each in timeouts))[0]) == code
    )


@pytest.mark.parametrize("setter", ["setTimeout", "setMeasureTiming"])
@pytest.mark.parametrize("devices", [(), ("hidl-1.2", "aidl-4")])
def test_timing_needs_a_single_device_whatever_the_state(setter, devices):
    execution, _ = ready(compiled(None, *devices))
    assert call(f"Execution_{setter}", execution, 1) == D
    do("Execution_compute", execution)
    assert call(f"Execution_{setter}", execution, 1) == D


def test_a_burst_serves_its_own_compilation_and_one_execution_at_a_time(drivers):
    compilation = compiled(None, "aidl-4")
    burst, (first, _), (second, _) = ask("Burst_create", compilation), ready(compilation), ready(compilation)
    assert call("Execution_burstCompute", first, ask("Burst_create", compiled())) == D
    with ThreadPoolExecutor() as pool, suffering(drivers["aidl-4"], hang_run=True):
        busy = pool.submit(call, "Execution_burstCompute", first, burst)
        while call("Execution_setReusable", first, False) == OK:
            time.sleep(0.001)
        assert call("Execution_burstCompute", second, burst) == call("Execution_compute", first) == S
        call("Burst_free", burst)
    assert busy.result() == call("Execution_burstCompute", second, burst) == OK
    call("Burst_free", burst)
    assert call("Execution_burstCompute", second, burst) == D


@pytest.mark.parametrize("way", ["compute", "burstCompute", "startCompute"])
def test_a_short_output_still_tells_its_shape(way):
    model = model_with(operand(2, 2), operand(0, 0), operand(0, 0))
    compilation = compiled(connect(model, [("NEG", [0], [1]), ("NEG", [1], [2])], [0], [1, 2]))
    execution, _ = ready(compilation, length=3)
    do("Execution_setOutput", execution, 1, None, ROOM, 64)
    assert launch(way, compilation, execution) == SHORT
    rank, dimensions = np.zeros(1, np.uint32), np.zeros(3, np.uint32)
    assert call("Execution_getOutputOperandRank", execution, 0, rank) == SHORT
    assert call("Execution_getOutputOperandDimensions", execution, 0, dimensions) == SHORT
    assert (rank.tolist(), dimensions.tolist(), output_shape(execution, 1)) == ([2], [2, 2, 0], (2, 2))


@pytest.mark.parametrize("query", ["Execution_getOutputOperandRank", "Execution_getOutputOperandDimensions"])
def test_a_shape_needs_a_success_and_a_good_index(query, drivers):
    (good, _), (bad, _) = ready(compilation := compiled(None, "aidl-4")), ready(compilation)
    assert refusal(query, good, 0) == S
    do("Execution_compute", good)
    assert [refusal(query, good, index) for index in (0, 1, -1)] == [OK, D, D]
    with suffering(drivers["aidl-4"], fail_run=True):
        assert call("Execution_compute", bad) == FAILED
    assert refusal(query, bad, 1) == S


def test_a_scalar_has_a_rank_but_no_dimensions():
    model = connect(model_with(operand(4), operand(type="INT32")), [("RANK", [0], [1])], [0], [1])
    execution, _ = ready(compiled(model), length=1)
    do("Execution_compute", execution)
    assert output_shape(execution) == ()
    assert refusal("Execution_getOutputOperandDimensions", execution, 0) == D


def durations(execution):
    return [ask("Execution_getDuration", execution, code, as_=ctypes.c_uint64) for code in range(4)]


@each_way
def test_a_driver_measures_its_time(way):
    compilation = compiled(None, "aidl-4")
    execution, _ = ready(compilation, ("setMeasureTiming", True))
    assert launch(way, compilation, execution) == OK
    hardware, driver, fenced_hardware, fenced_driver = durations(execution)
    assert 0 < fenced_hardware <= hardware <= driver < 2**64 - 1
    assert fenced_driver <= driver


def test_a_duration_that_is_unavailable_or_was_not_measured():
    compilation = compiled(unary("RELU"), "hidl-1.0")
    (measured, _), (plain, _) = ready(compilation, ("setMeasureTiming", True)), ready(compilation)
    assert [refusal("Execution_getDuration", measured, code) for code in (-1, 4, 0)] == [D, D, S]
    for execution in (measured, plain):
        do("Execution_compute", execution)
    assert durations(measured) == [2**64 - 1] * 4
    assert call("Execution_getDuration", plain, 0, answer := np.zeros(1, np.uint64)) == S
    assert answer.item() == 2**64 - 1
    failed, _ = ready(compiled(None, "aidl-4"), ("setMeasureTiming", True), ("setTimeout", 1))
    assert [call("Execution_compute", failed), refusal("Execution_getDuration", failed, 0)] == [LATE, S]


def test_an_output_of_the_wrong_shape_is_computed_once():
    model = model_with(operand(4), operand(2, type="TENSOR_INT32"), operand(0, 0))
    compilation = compiled(connect(model, [("RESHAPE", [0, 1], [2])], [0, 1], [2]), "aidl-4")
    execution, shape, result = ask("Execution_create", compilation), np.int32([4, 1]), np.zeros(4, np.float32)
    do("Execution_setInput", execution, 0, None, X, X.nbytes)
    do("Execution_setInput", execution, 1, None, shape, shape.nbytes)
    do("Execution_setOutput", execution, 0, operand(2, 2), result, result.nbytes)
    before = runtime().statistics().devices["aidl-4"].requests
    assert call("Execution_compute", execution) == SHORT
    assert runtime().statistics().devices["aidl-4"].requests == before + 1
