"""For random graphs over random devices, splitting changes no result and each preference is its fold."""

import numpy as np
import pytest

from nnsched import MemoryPreference
from nnsched.core.levels import FeatureLevel
from nnsched.ops.reference import run_graph
from nnsched.testing import random_graph
from tests.fakes import FakeDevice


def random_devices(rng, operations):
    def device(name):
        taken = {operation.origin for operation in operations if rng.random() < 0.6}
        return FakeDevice(
            name,
            rng.choice(list(FeatureLevel)[3 if name == "a" else 0 :]),
            takes=lambda operation: operation.origin in taken,
            figure=rng.uniform(0.1, 1),
            prompt=rng.random() < 0.7,
            prefers=MemoryPreference(*(1 << int(bits) for bits in rng.integers(0, 10, 2))),
        )

    return list(rng.permutation([*map(device, "abc"), FakeDevice("cpu")]))


def own_pair(device):
    if device.feature_level < 31:
        return 64, 1
    return (device.prefers.alignment, device.prefers.padding) if device.prefers else (64, 64)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("placement", ["android", "cost"])
async def test_split_equals_unsplit(open_runtime, seed, placement):
    model, inputs = (sample := random_graph(seed, layers=10)).model, sample.inputs
    devices = random_devices(np.random.default_rng(seed), model.graph.operations)
    net = await open_runtime(*devices, strict=True).compile(model, placement=placement)
    plan, buffers = net.plan, net.allocate()
    assert len(plan.steps) > 1 or placement == "cost"

    for buffer, values in zip(buffers.inputs, inputs, strict=True):
        buffer[...] = values
    for result in (await net.start(*inputs), await net.run(*buffers.inputs, out=buffers.outputs)):
        for actual, expected in zip(result, run_graph(model.graph, inputs), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)

    for index, boundary in plan.main.boundaries.items():
        users = [step for step in plan.steps if index in (*step.inputs, *step.outputs)]
        alignments, paddings = zip((16, 1), *(own_pair(step.device) for step in users), strict=True)
        assert boundary.preference == MemoryPreference(max(alignments), max(paddings))
    for device in devices:
        alignment, padding = own_pair(device)
        for slot in (slot for request in device.executed for slot in (*request.inputs, *request.outputs)):
            assert slot.array.ctypes.data % alignment == 0
            assert (slot.array.nbytes + slot.padding) % padding == 0
