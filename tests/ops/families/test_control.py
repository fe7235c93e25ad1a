import numpy as np
import pytest

from nnsched.core.errors import BadDataError, CancelledError, DeadlineError
from nnsched.graph.graph import FromTensor
from nnsched.graph.types import Kind
from nnsched.ops.inference import checked
from nnsched.ops.reference import run_graph
from tests.graphs import constant, graph, op, tensor
from tests.ops.operands import level, plain_type, run, run_all

INT32 = plain_type(np.int32)


def number():
    return tensor([1], Kind.INT32)


def adding(amount):
    return graph([number(), constant([amount]), number()], [op("ADD", [0, 1], [2])], [0], [2])


def below(limit):
    return graph([number(), constant([limit]), tensor([1], Kind.BOOL)], [op("LESS", [0, 1], [2])], [0], [2])


def looping(condition, body):
    return graph([number(), number()], [op("WHILE", [0], [1], condition=condition, body=body)], [0], [1])


@pytest.mark.parametrize(("condition", "expected"), [(True, 11), (False, 12)])
def test_if_takes_one_branch(condition, expected):
    result = run("IF", [condition], [10], to=INT32, then_branch=adding(1), else_branch=adding(2))
    assert result.tolist() == [expected]


@pytest.mark.parametrize(("start", "expected"), [(0, 12), (50, 50)])
def test_while_runs_until_its_condition_fails_which_may_be_at_once(start, expected):
    assert run("WHILE", [start], condition=below(10), body=adding(3)).tolist() == [expected]


def test_loops_and_branches_nest():
    tensors = [number(), constant([5]), tensor([1], Kind.BOOL), number()]
    choice = op("IF", [2, 0], [3], then_branch=looping(below(7), adding(2)), else_branch=adding(100))
    body = graph(tensors, [op("LESS", [0, 1], [2]), choice], [0], [3])
    assert run("WHILE", [0], condition=below(200), body=body).tolist() == [208]


def test_a_carried_value_may_grow():
    row = tensor([None], Kind.INT32)
    body = graph([row, row], [op("CONCATENATION", [0, 0], [1], axis=0)], [0], [1])
    operations = [op("SHAPE", [0], [1]), op("LESS", [1, 2], [3])]
    short = graph([row, number(), constant([5]), tensor([1], Kind.BOOL)], operations, [0], [3])
    (result,) = run_all("WHILE", [1, 2], to=[INT32], condition=short, body=body)
    assert result.tolist() == [1, 2] * 4


def test_if_knows_the_extents_on_which_its_branches_agree():
    def tiling(times):
        return graph([tensor(None), tensor(None)], [op("TILE", [0], [1], multiples=(times, 2))], [0], [1])

    choice = op("IF", [0, 1], [2], then_branch=tiling(1), else_branch=tiling(2))
    model = checked(graph([tensor([1], Kind.BOOL), tensor([2, 3]), tensor(None)], [choice], [0, 1], [2]))
    assert model.tensors[2].type.shape == (None, 6)


def test_an_endless_inner_loop_stops_at_the_loop_timeout():
    model = checked(looping(below(1), looping(below(1), adding(0))))
    with pytest.raises(DeadlineError, match=r"loop timeout of 0\.01 s"):
        run_graph(model, [np.zeros(1, np.int32)], loop_timeout=0.01)


def test_a_checkpoint_stops_even_a_loop_without_operations():
    passing = graph([tensor([1], Kind.BOOL)], [], [0], [0])
    loop = op("WHILE", [0], [1], condition=passing, body=passing)
    model, calls = checked(graph([tensor([1], Kind.BOOL)] * 2, [loop], [0], [1])), []

    def checkpoint():
        calls.append(None)
        if len(calls) == 20:
            raise CancelledError("stopped")

    with pytest.raises(CancelledError, match="stopped"):
        run_graph(model, [np.ones(1, bool)], checkpoint=checkpoint)


def test_a_branch_that_breaks_its_declared_shape_is_an_error():
    tensors = [tensor([6]), tensor([2], Kind.INT32), tensor([2, 3])]
    branch = graph(tensors, [op("RESHAPE", [0], [2], shape=FromTensor(1))], [0, 1], [2])
    inputs = [True], np.ones(6, np.float32), [3, 2]
    with pytest.raises(BadDataError, match=r"gave the shape \[3, 2\]"):
        run("IF", *inputs, to=plain_type(np.float32), then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    ("inputs", "else_branch", "message"),
    [
        (([True, False], [1]), adding(1), "one boolean"),
        (([1], [1]), adding(1), "one boolean"),
        (([True], [1], [1]), adding(1), "must number 2"),
        (([True], [1]), below(1), "outputs of else_branch differ in type"),
        (([True], [1]), FromTensor(1), "must be a subgraph"),
    ],
)
def test_branches_must_suit_the_operation(inputs, else_branch, message):
    with pytest.raises(BadDataError, match=message):
        run("IF", *inputs, to=INT32, then_branch=adding(1), else_branch=else_branch)


def test_the_level_covers_the_subgraphs_and_the_values_passed_to_them():
    def level_with(branch, value):
        return level("IF", [True], value, to=plain_type(value.dtype), then_branch=branch, else_branch=branch)

    reversing = graph([number(), number()], [op("REVERSE", [0], [1], axes=(0,))], [0], [1])
    assert level_with(adding(1), np.ones(1, np.int32)) == 4
    assert level_with(reversing, np.ones(1, np.int32)) == 7
    assert level_with(graph([tensor([1], Kind.INT64)], [], [0], [0]), np.ones(1, np.int64)) is None
