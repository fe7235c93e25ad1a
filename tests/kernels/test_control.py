import numpy as np
import pytest

from nnsched import ModelBuilder
from nnsched.core.errors import DeadlineError
from tests.kernels.guarded import check, run_guarded, table_of

SHAPE = (3, 40)


def function(compute, *types):
    b = ModelBuilder()
    return b.build(*compute(b, *(b.input(f"x{at}", *type_) for at, type_ in enumerate(types))))


def loop(b, count, first, second, body):
    """Carries a counter and two tensors, and reads `count` without changing it."""
    types = ((1,), "int32"), (SHAPE,), (SHAPE,), ((1,), "int32")
    return b.while_(
        np.zeros(1, np.int32),
        first,
        second,
        count,
        condition=function(lambda b, i, x, y, n: [b.less(i, n)], *types),
        body=function(lambda b, i, x, y, n: [b.add(i, 1), *body(b, x, y, n)], *types),
        outputs=2,
    )


def model_with(body):
    def compute(b, count, x):
        rounds, result = loop(b, count, b.neg(x), b.abs(x), body)
        return rounds, b.add(result, x)

    return function(compute, ((1,), "int32"), (SHAPE,))


def inputs(count):
    return [np.array([count], np.int32), np.random.default_rng(0).standard_normal(SHAPE, np.float32)]


@pytest.mark.parametrize("count", [0, 1, 4])
@pytest.mark.parametrize(
    "body",
    [
        lambda b, x, y, n: (y, x),
        lambda b, x, y, n: (b.add(b.mul(x, 0.5), b.tanh(b.neg(y))), y),
        lambda b, x, y, n: (b.fully_connected(y, np.eye(40, dtype=np.float32)[::-1]), b.sub(x, y)),
        lambda b, x, y, n: (loop(b, n, x, y, lambda b, x, y, n: (b.add(x, y), x))[1], b.neg(y)),
    ],
    ids=["swap", "one unchanged", "layer", "nested"],
)
def test_while_is_native(body, count):
    check(model_with(body), inputs(count), threads=2)


@pytest.mark.parametrize("taken", [False, True])
def test_if_is_native(taken):
    def compute(b, condition, x):
        then_branch = function(lambda b, x: [x, b.exp(b.neg(x))], (SHAPE,))
        else_branch = function(lambda b, x: [b.abs(x), b.constant(np.ones(SHAPE, np.float32))], (SHAPE,))
        return [b.sub(*b.if_(condition, b.tanh(x), then_branch=then_branch, else_branch=else_branch))]

    check(function(compute, ((1,), "bool"), (SHAPE,)), [np.array([taken]), inputs(0)[1]])


def test_a_loop_stops_at_its_timeout():
    with pytest.raises(DeadlineError, match=r"loop timeout of 0\.01 s"):
        run_guarded(table_of(model_with(lambda b, x, y, n: (y, x))), inputs(2**31 - 1), loop_timeout=0.01)
