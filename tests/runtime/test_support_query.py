from dataclasses import replace

import numpy as np
import pytest

from nnsched import BadDataError, Model, Runtime
from nnsched.devices import SimulatedDevice
from nnsched.graph.graph import Origin
from tests.fakes import FakeDevice, plus_one, three_steps
from tests.tflite_files import constant, operator, subgraph, tensor, write


def with_origins(*indices):
    graph = three_steps().graph
    pairs = zip(graph.operations, indices, strict=True)
    return Model(replace(graph, operations=tuple(replace(op, origin=Origin(at, "")) for op, at in pairs)))


async def test_each_operation_has_its_takers_and_the_others_reasons(open_runtime):
    runtime = open_runtime(old := FakeDevice("old", 27), FakeDevice("adder", takes={"ADD"}))
    add, absolute, multiply = await runtime.supported_operations(three_steps())
    assert (add.index, add.name, add.devices, add.refusals) == (0, "ADD", ("old", "adder"), {})
    assert (multiply.supported, multiply.refusals) == (True, {"adder": "not on its list"})
    assert (absolute.supported, absolute.devices) == (False, ())
    assert absolute.refusals["old"] == "it needs feature level 29, and the device has 27"
    alone = await runtime.supported_operations(three_steps(), devices=["adder"])
    assert [each.supported for each in alone] == [True, False, False]
    assert not old.steps


def test_the_answers_follow_the_users_own_operations():
    with Runtime([FakeDevice("a", takes={"ADD"}), FakeDevice("b", takes={"ABS"})]) as runtime:
        shuffled = runtime.supported_operations_sync(with_origins(2, 0, 1))
        assert [(each.index, each.devices) for each in shuffled] == [(0, ("b",)), (1, ()), (2, ("a",))]
        in_two_parts, _ = runtime.supported_operations_sync(with_origins(0, 0, 1))
        assert (in_two_parts.supported, in_two_parts.devices) == (True, ())


async def test_shapes_count(open_runtime):
    runtime = open_runtime(FakeDevice("old", 28))
    for shape, supported in (((3,), True), ((0,), False)):
        (add,) = await runtime.supported_operations(plus_one((None,)), shapes=[shape])
        assert add.supported is supported


async def test_a_device_that_fails_to_answer_supports_nothing(runtime, device):
    device.fails = {"query"}
    (add,) = await runtime.supported_operations(plus_one(), devices=[device])
    assert not add.supported
    assert "query broke" in add.refusals["cpu"]


@pytest.mark.parametrize("devices", [[], ["npu"], ["cpu", "cpu"]])
async def test_bad_lists(runtime, devices):
    with pytest.raises(BadDataError):
        await runtime.supported_operations(plus_one(), devices=devices)


def test_a_driver_names_per_channel_dense_weights():
    x, y = tensor([1, 2], np.int8, 0.1), tensor([1, 2], np.int8, 0.1)
    operands = [x, constant(np.eye(2), np.int8, [0.1, 0.2]), constant([0, 0])]
    file = write(subgraph([x], [y], [operator("FULLY_CONNECTED", operands, [y], "FullyConnectedOptions")]))
    with Runtime([SimulatedDevice("aidl-4")]) as runtime:
        (support,) = runtime.supported_operations_sync(file)
    assert "not per-channel weights" in support.refusals["aidl-4"]
