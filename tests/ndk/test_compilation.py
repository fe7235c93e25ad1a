import ctypes

import pytest

from nnsched import ExecutionPreference, Priority
from tests.ndk.client import FAILED, LATE, OK, D, S, ask, call, device_named, do, listed, operand, refusal
from tests.ndk.models import (
    X,
    compilation_of,
    compiled,
    connect,
    failed_compilation,
    model_with,
    ready,
    suffering,
    unary,
)

pytestmark = pytest.mark.usefixtures("drivers")

QUERIES = [
    f"Compilation_getPreferredMemory{what}For{side}"
    for side in ("Input", "Output")
    for what in ("Alignment", "Padding")
]
TOKEN = bytes(range(32))


def test_creating_needs_a_finished_model_and_distinct_devices():
    device = device_named("aidl-4")
    assert refusal("Compilation_create", unary()) == S
    assert refusal("Compilation_createForDevices", unary(), *listed(device)) == S
    for devices in (listed(), listed(device, device)):
        assert refusal("Compilation_createForDevices", unary(), *devices) == D


@pytest.mark.parametrize("make", [lambda: compiled(None, "aidl-4"), failed_compilation])
def test_nothing_is_set_after_the_finish(make):
    calls = {
        "setPreference": [1],
        "setPriority": [100],
        "setTimeout": [1],
        "setCaching": [b".", TOKEN],
        "finish": [],
    }
    compilation = make()
    assert {call(f"Compilation_{name}", compilation, *rest) for name, rest in calls.items()} == {S}


@pytest.mark.parametrize(
    ("setter", "good", "bad"),
    [("Preference", [0, 1, 2], [-1, 3]), ("Priority", [90, 100, 110], [0, 99, 111])],
)
def test_only_the_listed_codes_are_taken(setter, good, bad):
    codes = [call(f"Compilation_set{setter}", compilation_of(), value) for value in good + bad]
    assert codes == [OK] * len(good) + [D] * len(bad)


def test_the_preference_and_the_priority_reach_the_device(drivers, monkeypatch):
    seen, prepare = [], drivers["aidl-4"].prepare

    def spying(graph, options):
        submit = (step := prepare(graph, options)).submit
        step.submit = lambda request, fences: seen.append(request.priority) or submit(request, fences)
        return seen.append(options.preference) or step

    monkeypatch.setattr(drivers["aidl-4"], "prepare", spying)
    compilation = compilation_of(None, "aidl-4")
    do("Compilation_setPreference", compilation, 0)
    do("Compilation_setPriority", compilation, 110)
    do("Compilation_finish", compilation)
    do("Execution_compute", ready(compilation)[0])
    assert seen == [ExecutionPreference.LOW_POWER, Priority.HIGH]


@pytest.mark.parametrize(
    ("device", "timeouts", "code"), [("aidl-4", [1], LATE), ("aidl-4", [1, 0], OK), ("hidl-1.2", [1], OK)]
)
def test_a_timeout_counts_from_level_30_until_it_is_cleared(device, timeouts, code):
    compilation = compilation_of(None, device)
    for nanoseconds in timeouts:
        do("Compilation_setTimeout", compilation, nanoseconds)
    assert call("Compilation_finish", compilation) == code


@pytest.mark.parametrize("devices", [(), ("hidl-1.2", "aidl-4")])
def test_a_timeout_needs_a_single_device(devices):
    assert call("Compilation_setTimeout", compilation_of(None, *devices), 10**9) == D


def test_a_cache_saves_compiling_and_one_that_fails_is_harmless(drivers, tmp_path):
    before = drivers["aidl-4"].cache_hits
    for folder in (bytes(tmp_path), bytes(tmp_path), b"/dev/null/\xff"):
        compilation = compilation_of(None, "aidl-4")
        do("Compilation_setCaching", compilation, folder, TOKEN)
        do("Compilation_finish", compilation)
        execution, result = ready(compilation)
        do("Execution_compute", execution)
        assert result.tolist() == (-X).tolist()
    assert drivers["aidl-4"].cache_hits == before + 1


def test_preferences_are_folded_over_androids_placement():
    model = connect(model_with(*[operand(4)] * 3), [("RELU", [0], [1]), ("NEG", [1], [2])], [0], [2])
    compilation = compiled(model, "hidl-1.0", "nnapi-reference")
    assert [ask(query, compilation, 0, as_=ctypes.c_uint32) for query in QUERIES] == [64, 1, 64, 64]


@pytest.mark.parametrize("query", QUERIES)
def test_a_preference_needs_a_successful_compilation_and_a_good_index(query):
    assert refusal(query, compilation_of(), 0) == refusal(query, failed_compilation(), 1) == S
    assert refusal(query, compiled(), 1) == refusal(query, compiled(), 2**32 - 1) == D


@pytest.mark.parametrize("user", ["Execution", "Burst"])
def test_its_users_need_a_successful_compilation(user):
    assert refusal(f"{user}_create", compilation_of()) == refusal(f"{user}_create", failed_compilation()) == S


def test_an_execution_that_outlives_its_compilation_fails():
    execution, _ = ready(compilation := compiled())
    call("Compilation_free", compilation)
    assert call("Execution_compute", execution) == S


def test_only_an_implicit_list_of_devices_falls_back(drivers):
    with suffering(drivers["aidl-4"], fail_prepare=True):
        assert call("Compilation_finish", compilation_of(None, "aidl-4", "nnapi-reference")) == FAILED
        assert call("Compilation_finish", compilation_of()) == OK
