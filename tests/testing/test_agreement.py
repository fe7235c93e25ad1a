import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from nnsched.core.errors import Error
from nnsched.devices import BlockingDevice, BlockingStep, SimulatedDevice
from nnsched.ops.reference import run_graph
from nnsched.testing import check_device
from tests.fakes import PATIENCE


class Flawed(BlockingDevice):
    """Computes by the reference, and then calls `flaw` on the steps that `where` chooses."""

    def __init__(self, flaw, where):
        super().__init__("flawed")
        self.flaw, self.where = flaw, where

    def supports(self, graph):
        return [None] * len(graph.operations)

    def prepare(self, graph, options):
        class Step(BlockingStep):
            def execute(step, request):
                results = run_graph(graph, [slot.array for slot in request.inputs])
                for slot, result in zip(request.outputs, results, strict=True):
                    slot.fill(result)
                if self.where([operation.kind for operation in graph.operations]):
                    self.flaw(request)

        return Step(self)


def overrun(request):
    slot = request.outputs[0]
    data = slot.array.reshape(-1).view(np.uint8)
    as_strided(data, (data.size + slot.padding + 1,))[-1] = 0


def spoil(request):
    request.outputs[0].array.flat[-1] = np.nan if request.outputs[0].array.dtype == np.float32 else 0


def test_declining_passes():
    agreement = check_device(SimulatedDevice("hidl-1.0"), range(8))
    assert agreement.checked["ADD"] > 0
    assert agreement.declined
    assert "SPLIT" not in agreement.checked


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (spoil, "1 of .* elements differ"),
        (overrun, "outside its buffers"),
        (lambda request: request.inputs[0].array.fill(0), "wrote to an input"),
        (lambda request: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_flaw_is_named_with_its_seed_and_operation(flaw, message):
    device = Flawed(flaw, lambda kinds: kinds == ["ADD"])
    with pytest.raises(Error, match=rf"flawed, seed \d+: operation \d+ \(ADD\): .*{message}"):
        check_device(device, range(0, 40, 2))


def test_a_flaw_that_needs_several_operations_is_found():
    with pytest.raises(Error, match=r"seed 0: operation 0 .* to operation .*, as one step"):
        check_device(Flawed(spoil, lambda kinds: len(kinds) > 1))


def test_a_device_that_hangs_fails():
    with pytest.raises(Error, match=r"seed 0: operation 0 .*not signalled within"):
        check_device(Flawed(lambda request: request.stop.wait_sync(), lambda _: True), timeout=0.01)


def test_a_hang_is_reported_even_if_the_device_promised_to_stop():
    ended, waits = threading.Event(), []
    device = Flawed(lambda _: waits.append(ended.wait(PATIENCE)), lambda _: True)
    device.stops_promptly = True
    with pytest.raises(Error, match="not signalled within"):
        check_device(device, timeout=0.05)
    assert not waits
    ended.set()
