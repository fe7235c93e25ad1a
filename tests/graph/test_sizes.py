"""Arithmetic on sizes gives what it would on integers, for all values that pass its guards."""

import operator
import random

import pytest

from nnsched.graph.sizes import Algebra, bounds_of, equal, evaluate, hint_of, larger, less, number_of, smaller


def floor_divide(a, b):
    return a // (abs(b) + 1)


def remainder(a, b):
    return a % (abs(b) + 1)


def branch(a, b):
    return a - b if a < b else a * 2


UNGUARDED = [operator.add, operator.sub, operator.mul, floor_divide, remainder, smaller, larger, less, equal]


def expression(rng, functions, depth):
    if not depth or rng.random() < 0.15:
        constant, at = rng.randint(-9, 9), rng.randrange(5)
        return lambda values: values[at] if at < len(values) else constant
    function, (a, b) = rng.choice(functions), [expression(rng, functions, depth - 1) for _ in range(2)]
    return lambda values: function(a(values), b(values))


@pytest.mark.parametrize("functions", [UNGUARDED, [*UNGUARDED, branch, max]], ids=["unguarded", "guarded"])
def test_random_expressions(functions):
    rng, checked = random.Random(0), 0
    for _ in range(400):
        algebra, compute = Algebra(), expression(rng, functions, 3)
        hints = [rng.randrange(30) for _ in range(3)]
        size = compute(symbols := [algebra.symbol(hint) for hint in hints])
        guards, (low, high) = algebra.take_guards(), bounds_of(size)
        assert hint_of(size) == compute(hints)
        assert functions is not UNGUARDED or not guards
        for _ in range(12):
            values = [rng.choice([0, 1, 2, 7, 8, 9, 31, 2**31 - 1]) for _ in symbols]
            known = dict(zip(map(number_of, symbols), values, strict=True))
            if all(evaluate(guard, known) for guard in guards):
                assert low <= evaluate(size, known) == compute(values) <= high
                checked += 1
    assert checked > 3000
