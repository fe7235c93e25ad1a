import queue

import pytest

from nnsched import Priority
from nnsched.devices import Capability, PrepareOptions, Slot
from nnsched.devices.remote.driver import Driver
from tests.fakes import PATIENCE, FakeDevice, floats, plus_one


@pytest.fixture
def hosted():
    """A device that takes one run at a time and holds it, and a function that sends it one."""
    device, driver, replies = FakeDevice(), Driver(), queue.SimpleQueue()
    device.capabilities = Capability.NONE
    driver.start(lambda: device, None)
    driver.prepare(1, plus_one().graph, PrepareOptions())
    device.go.clear()

    def run(number):
        settings = 1, Priority.MEDIUM, None, 2.0, False
        driver.run(number, settings, [Slot(floats(1, 2, 3))], [Slot()], (), lambda *each: replies.put(each))

    yield device, driver, run, lambda: replies.get(timeout=PATIENCE)
    device.go.set()
    driver.close()


def test_a_run_that_was_given_up_still_keeps_its_turn_and_its_step(hosted):
    device, driver, run, reply = hosted
    run(1)
    device.entered.wait_sync(PATIENCE)
    driver.stop(1)
    run(2)
    driver.release(1)
    assert (len(device.submitted), device.steps[0].closed) == (1, False)
    device.go.set()
    assert [reply()[1][-1][0].tolist() for _ in range(2)] == [[2, 3, 4]] * 2
    run(3)
    assert "freed" in reply()[0][1]


def test_a_stop_may_overtake_its_run(hosted):
    device, driver, run, reply = hosted
    driver.stop(1)
    run(1)
    assert reply()[0][0] == "CancelledError"
    assert not device.executed
