import pytest

from nnsched import Error, ModelBuilder
from nnsched.plan.support import ask
from tests.fakes import FakeDevice, model_of, plus_one, three_steps


def answers(device, model):
    found = ask(device, model.graph)
    return [found[operation] for operation in model.graph.operations]


def test_a_driver_sees_only_its_slice():
    device = FakeDevice(level=27)
    assert answers(device, three_steps()) == [None, "it needs feature level 29, and the device has 27", None]
    (shown,) = device.shown
    add, mul = shown.operations
    assert (add.kind, mul.kind) == ("ADD", "MUL")
    assert shown.inputs == (add.inputs[0], mul.inputs[0])
    assert shown.outputs == (*add.outputs, *mul.outputs)


def test_only_a_device_at_the_runtimes_level_sees_extensions():
    model, older, newest = model_of(lambda b, x: b.cos(x)), FakeDevice(level=1000007), FakeDevice()
    assert "NNAPI has no such operation" in answers(older, model)[0]
    assert not older.shown
    assert answers(newest, model) == [None]


@pytest.mark.parametrize(
    ("shape", "scale", "reason"),
    [((2, 2), 0.5, None), ((2, 2), 0.25, "must keep the scale"), ((2,) * 5, 0.25, "no such operation")],
)
def test_a_mean_that_rescales_is_withheld_for_that_reason(shape, scale, reason):
    b = ModelBuilder()
    model = b.build(b.mean(b.input("x", shape, "uint8", scale=0.5), axes=(0,), scale=scale))
    (answer,) = answers(FakeDevice(level=29), model)
    assert reason in answer if reason else answer is None


def test_a_partial_slice_with_control_flow_counts_for_nothing():
    same = plus_one((1,))
    model = model_of(lambda b, x: b.if_(b.less(b.cos(x), 0), x, then_branch=same, else_branch=same), (1,))
    assert all(answers(FakeDevice(level=30), model))


def test_empty_tensors_are_withheld_below_level_29():
    assert "29" in answers(FakeDevice(level=28), plus_one((0, 3)))[0]
    assert answers(FakeDevice(level=29), plus_one((0, 3))) == [None]


@pytest.mark.parametrize("reply", [[], [True]])
def test_a_malformed_answer_is_a_failure(reply):
    device = FakeDevice()
    device.supports = lambda graph: reply
    with pytest.raises(Error, match="None or a reason"):
        answers(device, plus_one())
