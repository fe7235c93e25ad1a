import ctypes
import os
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnsched import ResultCode
from tests.ndk.client import FAILED, LATE, OK, SHORT, D, S, ask, call, do, listed, refusal
from tests.ndk.models import X, compiled, endless, ready, suffering, unary

pytestmark = pytest.mark.usefixtures("drivers")

FENCED = "Execution_startComputeWithDependencies"


class Gate:
    """A client's own fence. Closing a socket that has unread data fails its peer."""

    def __init__(self):
        self._ours, theirs = socket.socketpair()
        with theirs:
            theirs.send(b"x")
            self.event = ask("Event_createFromSyncFenceFd", theirs.fileno())

    def open(self):
        self._ours.recv(1)
        self._ours.close()

    def fail(self):
        self._ours.close()


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.fail()


def after(execution, *events, nanoseconds=0):
    return ask(FENCED, execution, *listed(*events), nanoseconds)


def polled(event, milliseconds):
    descriptor, poller = ask("Event_getSyncFenceFd", event, as_=ctypes.c_int), select.poll()
    poller.register(descriptor, select.POLLIN)
    happened = poller.poll(milliseconds)
    os.close(descriptor)
    return "pending" if not happened else "failed" if happened[0][1] & select.POLLERR else "signalled"


@pytest.mark.parametrize("descriptor", [0, -1, 99999])
def test_a_bad_descriptor_is_no_fence(descriptor):
    assert refusal("Event_createFromSyncFenceFd", descriptor) == D


@pytest.mark.parametrize("device", ["nnapi-reference", "aidl-4"])
def test_a_chain_reads_nothing_until_its_fence_signals(device, gate):
    compilation, rows = compiled(None, device), np.zeros((3, 4), np.float32)
    event = gate.event
    for at in range(2):
        execution = ask("Execution_create", compilation)
        do("Execution_setInput", execution, 0, None, rows[at], 16)
        do("Execution_setOutput", execution, 0, None, rows[at + 1], 16)
        event = after(execution, event)
    assert polled(event, 20) == polled(gate.event, 0) == "pending"
    rows[0] = X
    gate.open()
    assert polled(event, -1) == "signalled"
    assert rows.tolist() == [X.tolist(), (-X).tolist(), X.tolist()]


def test_a_fenced_execution_is_in_computation_until_its_event_is_waited_for():
    execution, _ = ready(compiled(None, "aidl-4"), ("setReusable", True))
    event = after(execution)
    assert polled(event, -1) == "signalled"
    call("Execution_free", execution)
    assert (
        call("Execution_compute", execution) == refusal("Execution_getOutputOperandRank", execution, 0) == S
    )
    assert refusal("Execution_startCompute", execution) == refusal(FENCED, execution, None, 0, 0) == S
    do("Event_wait", event)
    do("Execution_compute", execution)
    call("Execution_free", execution)
    assert call("Execution_compute", execution) == D


def test_a_failed_dependency_fails_the_execution(gate):
    (first, result), (second, _) = ready(compilation := compiled()), ready(compilation)
    event = after(first, gate.event)
    gate.fail()
    assert call("Event_wait", event) == call("Event_wait", gate.event) == FAILED
    assert not result.any()
    assert refusal(FENCED, second, *listed(gate.event), 0) == FAILED


def test_so_does_one_without_a_fence(drivers):
    short, _ = ready(compiled(unary(result=(0,)), "aidl-4"), length=1)
    execution, _ = ready(compiled(None, "nnapi-reference"))
    with suffering(drivers["aidl-4"], hang_run=True):
        event = after(execution, dependency := ask("Execution_startCompute", short))
    assert (call("Event_wait", dependency), call("Event_wait", event)) == (SHORT, FAILED)
    assert polled(event, 0) == "failed"
    assert refusal("Execution_getOutputOperandRank", execution, 0) == S


def test_a_fenced_launch_needs_whole_shapes_and_for_a_duration_a_single_device():
    assert refusal(FENCED, ready(compiled(unary(result=(0,))))[0], None, 0, 0) == D
    assert refusal(FENCED, ready(compiled())[0], None, 0, 10**9) == D


def test_the_duration_runs_from_the_last_fence(gate):
    event = after(ready(compiled(None, "aidl-4"))[0], gate.event, nanoseconds=400_000_000)
    looping, _ = ready(compiled(endless(), "nnapi-reference"), ("setLoopTimeout", 15 * 10**9))
    late = after(looping, event, nanoseconds=1_000_000)
    time.sleep(0.45)
    gate.open()
    assert (call("Event_wait", event), polled(late, 10_000), call("Event_wait", late)) == (OK, "failed", LATE)


def test_only_a_fenced_launch_from_level_30_has_a_descriptor():
    started = ask("Execution_startCompute", ready(compiled(None, "aidl-4"))[0])
    for event in (started, after(ready(compiled(None, "hidl-1.2"))[0])):
        assert call("Event_getSyncFenceFd", event, answer := np.zeros(1, np.int32)) == D
        assert (answer.item(), call("Event_wait", event)) == (-1, OK)


def test_many_may_wait_and_freeing_waits_too(gate):
    execution, result = ready(compiled())
    event = after(execution, gate.event)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(call, "Event_wait", gate.event) for _ in range(3)]
        freeing = pool.submit(call, "Event_free", event)
        time.sleep(0.05)
        early = [each.done() for each in (*waits, freeing)]
        gate.open()
    assert not any(early)
    assert [each.result() for each in waits] == [call("Event_wait", gate.event)] * 3 == [OK] * 3
    assert (result.tolist(), call("Event_wait", event)) == ((-X).tolist(), D)


def test_the_event_of_start_compute_blurs_a_dead_driver(drivers):
    compilation = compiled(None, "hidl-1.2")
    with suffering(drivers["hidl-1.2"], die=True):
        assert call("Execution_compute", ready(compilation)[0]) == ResultCode.DEAD_OBJECT
        assert call("Event_wait", ask("Execution_startCompute", ready(compilation)[0])) == FAILED
