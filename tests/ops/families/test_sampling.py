import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import plain_type, run


def draw(logits, seeds=(1, -2), samples=20000):
    return run("RANDOM_MULTINOMIAL", logits, seeds, to=plain_type(np.int32), samples=samples)


def test_each_row_follows_its_softmax():
    drawn = draw([[1000, 1000 + np.log(3), -np.inf], [np.nan, 0, 0]])
    shares = [np.bincount(row, minlength=3) / len(row) for row in drawn]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], rtol=0.05)


def test_seeds_fix_the_draws_unless_both_are_zero():
    even = [[0.0, 0.0]]
    np.testing.assert_array_equal(draw(even, (0, 7)), draw(even, (0, 7)))
    assert (draw(even, (0, 7)) != draw(even, (7, 0))).any()
    assert (draw(even, (0, 0)) != draw(even, (0, 0))).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[-np.inf]],), "no finite value"),
        (([[0.0]], (1, 2, 3)), "seeds must have shape"),
        (([[0.0]], (1, 2), -1), "must not be negative"),
        (([[0.0]], (1, 2), 2**31 - 1), "bytes"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(BadDataError, match=message):
        draw(*arguments)
