import json

import pytest

from nnsched import MemoryPreference, ModelBuilder
from nnsched.plan.partition import Role
from tests.fakes import FakeDevice, model_of, plus_one
from tests.plan.plans import pair, plan_of


def devices():
    """Each kind of operation has a device, and a pair, that can be told from the others."""
    pairs = {"ADD": (128, 1), "MUL": (16, 256), "LESS": (512, 2), "NEG": (32, 1024)}
    drivers = [
        FakeDevice(kind, takes={kind}, figure=0.5, prefers=MemoryPreference(*each))
        for kind, each in pairs.items()
    ]
    return [*drivers, FakeDevice("cpu")]


def pairs(plan):
    graph = plan.main.graph
    return [pair(plan.main, index) for index in (*graph.inputs, *graph.outputs)]


@pytest.mark.parametrize(
    ("level", "reported", "expected"),
    [(27, None, (64, 1)), (30, (256, 256), (64, 1)), (31, None, (64, 64)), (31, (256, 8), (256, 8))],
)
def test_a_simple_plan_has_its_devices_pair_everywhere(level, reported, expected):
    device = FakeDevice(level=level, prefers=reported and MemoryPreference(*reported))
    model = model_of(lambda b, x, unused: (b.add(x, 1), b.constant([1.0])), (3,), (3,))
    assert pairs(plan_of(model, [device])) == [expected] * 4


def test_an_output_folds_its_writer_and_later_readers_and_an_unused_input_nothing():
    model = model_of(lambda b, x, unused: (first := b.add(x, 1), b.mul(first, 2)), (3,), (3,))
    plan = plan_of(model, devices())
    assert pairs(plan) == [(128, 1), (16, 1), (128, 256), (16, 256)]
    assert plan.main.boundaries[model.graph.outputs[0]].roles == (Role(0, "output", 0), Role(1, "input", 0))


def branching(b, flag, x):
    then, other = plus_one((1,)), model_of(lambda b, x: b.neg(b.mul(x, 2)), (1,))
    return b.if_(flag, x, then_branch=then, else_branch=other)


def test_an_if_takes_the_roles_of_both_branches_and_its_condition_none():
    b = ModelBuilder()
    model = b.build(branching(b, b.input("flag", (1,), "bool"), b.input("x", (1,))))
    assert pairs(plan_of(model, devices())) == [(16, 1), (128, 256), (128, 1024)]


def looping(body):
    condition = model_of(lambda b, x: b.less(x, 100), (1,))
    return model_of(lambda b, x: b.while_(x, condition=condition, body=model_of(body, (1,))), (1,))


def test_a_loop_feeds_its_body_back_and_copies_its_result_out():
    plan = plan_of(looping(lambda b, x: b.neg(b.mul(x, -2))), devices())
    assert pairs(plan) == [(512, 256), (16, 1)]
    body = plan.main.stages[0].bodies[1]
    assert pair(body, body.graph.outputs[0]) == (512, 1024)


def test_nesting_is_transitive_and_explained():
    plan = plan_of(looping(lambda b, x: branching(b, b.constant([True]), x)), devices())
    assert pairs(plan)[0] == (512, 256)
    told = json.loads(json.dumps(plan.explain()))
    assert [(step["scope"], step["device"], step["after"]) for step in told["steps"]] == [
        ("main/0/condition", "LESS", []),
        ("main/0/body/0/then", "ADD", []),
        ("main/0/body/0/else", "MUL", []),
        ("main/0/body/0/else", "NEG", [2]),
    ]
    assert [role["step"] for role in told["inputs"][0]["roles"]] == [0, 1, 2]
    assert [(each["offset"], each["padded_length"]) for each in told["temporaries"]] == [(0, 1024)]
    (operation,) = told["steps"][1]["operations"]
    assert {each["device"]: each["declined"] for each in operation["rejections"]} == {
        **dict.fromkeys(("MUL", "LESS", "NEG"), True),
        "cpu": False,
    }
