from dataclasses import replace

import pytest

from nnsched import BadDataError, ExecutionPreference, Model
from nnsched.devices.interface import Performance
from nnsched.graph.graph import Graph, Operation, Origin, Tensor
from nnsched.graph.types import Kind, TensorType
from nnsched.ops.inference import checked
from nnsched.plan.layout import lay_out
from nnsched.plan.order import run_order
from nnsched.plan.partition import ControlFlow
from tests.fakes import FakeDevice, doubling_until, model_of, names, plus_one, three_steps
from tests.plan.plans import pair, plan_of


def numbered(tensors, inputs, outputs, *lines):
    """A model from lines such as "t2 ADD a b", whose tensors are numbered in the order listed."""
    at = {name: index for index, name in enumerate(tensors.split())}
    operations = [
        Operation(kind, tuple(at[name] for name in reads), (at[result],), {}, Origin(index, result))
        for index, (result, kind, *reads) in enumerate(map(str.split, lines))
    ]
    graph = Graph(
        tuple(Tensor(TensorType(Kind.FLOAT32, (3,)), name) for name in at),
        tuple(operations),
        *(tuple(at[name] for name in each.split()) for each in (inputs, outputs)),
    )
    return Model(checked(graph)), at


def test_the_first_worked_example():
    model, at = numbered(
        *("a b t2 t3 o4 t5 c t7 o8", "a b c", "o4 o8"),
        *("t2 ADD a b", "t3 ADD a t2", "o4 MUL a t3", "t5 MUL t2 o4", "t7 ADD t3 t5", "o8 ADD c t7"),
    )
    plan = plan_of(model, [FakeDevice("D", 30, takes={"ADD"}, figure=0.5), FakeDevice("cpu")])

    def spelt(indices):
        return " ".join(model.graph.tensors[index].name for index in indices)

    assert [
        (step.device.name, spelt(step.inputs), spelt(step.outputs), step.after) for step in plan.steps
    ] == [
        ("D", "a b", "t2 t3", ()),
        ("cpu", "a t3 t2", "o4 t5", (0,)),
        ("D", "c t3 t5", "o8", (0, 1)),
    ]
    assert {name: pair(plan.main, at[name]) for name in ("a", "o4", "b", "c", "o8")} == {
        **dict.fromkeys(("a", "o4"), (64, 64)),
        **dict.fromkeys(("b", "c", "o8"), (64, 1)),
    }
    layout = lay_out(plan.main)
    assert [layout.temporaries[at[name]].offset for name in ("t2", "t3", "t5")] == [0, 64, 128]
    assert layout.pool_size == 192


def test_the_second_worked_example():
    model, _ = numbered("x p q r s", "x", "s", "p ADD x x", "q MUL x x", "r MUL p p", "s ADD q r")
    a, b = FakeDevice("A", takes={"ADD"}), FakeDevice("B", takes={"MUL"})

    def steps(devices):
        plan = plan_of(model, devices)
        return [
            step.device.name + "".join(each.origin.name for each in step.operations) for step in plan.steps
        ]

    assert [operation.origin.name for operation in run_order(model.graph)] == list("qprs")
    assert steps([a, b]) == ["Bq", "Ap", "Br", "As"]
    assert steps([b, a]) == ["Ap", "Bqr", "As"]


def test_a_step_reads_inputs_then_temporaries_then_outputs():
    model, at = numbered("x t o u r", "x", "o r", "t ADD x x", "o ADD t t", "u MUL o t", "r MUL u x")
    plan = plan_of(model, [FakeDevice("A", takes={"ADD"}), FakeDevice("B", takes={"MUL"})])
    assert plan.steps[0].outputs == (at["o"], at["t"])
    assert plan.steps[1].inputs == (at["x"], at["t"], at["o"])


def test_a_step_may_lack_inputs_or_readers():
    model, _ = numbered("x unused r", "x", "r", "unused MUL x x", "r ADD x x")
    devices = [FakeDevice("A", takes={"ADD"}), FakeDevice("B", takes={"MUL"})]
    assert [step.outputs for step in plan_of(model, devices).steps] == [(1,), (2,)]
    constant = model_of(lambda b, x: b.add(x, b.mul([1.0, 2.0, 3.0], 2.0)))
    assert plan_of(constant, devices).steps[0].inputs == ()


def test_ties_go_to_the_cpu_wherever_it_is_and_otherwise_to_the_earlier_device():
    first, second, cpu = FakeDevice("first"), FakeDevice("second"), FakeDevice("cpu")
    assert names(plan_of(plus_one(), [first, cpu, second])) == ["cpu"]
    plan = plan_of(plus_one(), [second, first])
    assert names(plan) == ["second"]
    ((rejection,),) = (choice.rejections for choice in plan.choices.values())
    assert (rejection.device, rejection.declined) == (first, False)
    assert "earlier device" in rejection.reason


def test_the_figure_is_that_of_the_first_inputs_type():
    driver = FakeDevice("driver", figure=0.5)
    driver.costs = replace(driver.costs, by_kind={Kind.FLOAT32: Performance(0.5)})
    model = model_of(lambda b, x: b.select(b.less(x, 0), x, x))
    assert names(plan_of(model, [driver, FakeDevice("cpu")])) == ["driver", "cpu"]


def test_low_power_and_relaxed_models_use_their_own_figures():
    frugal = FakeDevice("frugal", figure=Performance(time=2, power=0.5))
    devices = [frugal, FakeDevice("cpu")]
    assert names(plan_of(plus_one(), devices)) == ["cpu"]
    assert names(plan_of(plus_one(), devices, preference=ExecutionPreference.LOW_POWER)) == ["frugal"]
    frugal.costs = replace(frugal.costs, relaxed=Performance(0.1))
    assert names(plan_of(model_of(lambda b, x: b.add(x, 1), relaxed=True), devices)) == ["frugal"]


@pytest.mark.parametrize("placement", ["android", "cost"])
def test_an_operation_that_nobody_takes_is_named_with_each_reason(placement):
    with pytest.raises(BadDataError, match=r"operation 1 \(ABS\).*old: it needs feature level 29"):
        plan_of(three_steps(), [FakeDevice("old", 27)], placement)


def test_control_flow_is_interpreted_only_if_the_cpu_wins_it_and_not_all_else():
    model, cpu = doubling_until(100), FakeDevice("cpu")
    assert [step.operations[0].kind for step in plan_of(model, [cpu]).steps] == ["WHILE"]
    assert names(plan_of(model, [FakeDevice("new", 30, figure=0.5), cpu])) == ["new"]
    plan = plan_of(model, [FakeDevice("old", 27, figure=0.5), cpu])
    assert isinstance(plan.main.stages[0], ControlFlow)
    assert names(plan) == ["cpu", "old"]
    with pytest.raises(BadDataError, match="WHILE"):
        plan_of(model, [FakeDevice("old", 29)])


def test_an_if_costs_the_mean_of_its_branches():
    branch = model_of(lambda b, x: b.add(b.add(x, 1), 1), (1,))
    model = model_of(
        lambda b, x: b.if_(b.less(x, 0), x, then_branch=branch, else_branch=plus_one((1,))), (1,)
    )
    plan = plan_of(model, [FakeDevice("driver", figure=0.5), FakeDevice("cpu")])
    assert (
        plan.choices[plan.main.graph.operations[1]]
        .rejections[0]
        .reason.endswith("2.5, against 1.25 on driver")
    )


def test_control_flow_over_unknown_sizes_runs_whole_on_the_cpu():
    same = plus_one((None,))
    model = model_of(
        lambda b, x, y: b.if_(b.less(x, 0), y, then_branch=same, else_branch=same), (1,), (None,)
    )
    plan = plan_of(model, [FakeDevice("driver", figure=0.5), FakeDevice("cpu")])
    assert [(step.device.name, step.operations[0].kind) for step in plan.steps] == [
        ("driver", "LESS"),
        ("cpu", "IF"),
    ]
