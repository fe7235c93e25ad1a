import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.ops.reference import run_graph
from tests.attention_cases import CASES


@pytest.mark.parametrize("make", CASES)
def test_the_definition(make):
    for case in make(3):
        case.check(*run_graph(case.model.graph, case.inputs))


@pytest.mark.parametrize(
    ("shapes", "attrs", "message"),
    [
        ([(3, 8), (1, 5, 8), (1, 5, 8)], {}, "3 or 4 axes"),
        ([(1, 3, 9), (1, 5, 8), (1, 5, 8)], {}, "query .* divide into 2 heads"),
        ([(1, 3, 8), (1, 3, 5, 4), (1, 5, 8)], {}, "key .* divide into 2 heads"),
        ([(1, 3, 8), (1, 5, 8), (1, 5, 8)], {"key_heads": 0}, "divide into 0 heads"),
        ([(1, 3, 8), (1, 5, 12), (1, 5, 12)], {"key_heads": 3}, "cannot share"),
        ([(1, 3, 8), (1, 5, 6), (1, 5, 8)], {}, "do not fit"),
        ([(1, 3, 8), (1, 5, 8), (1, 4, 8)], {}, "do not fit"),
        ([(1, 3, 8), (1, 5, 8), (1, 5, 8), (2, 3, 5)], {"heads": 1}, "do not fit"),
        ([(2, 3, 8), (3, 5, 8), (3, 5, 8)], {}, "broadcast"),
        ([(1, 3, 8), (1, 5, 8), (1, 5, 8), (4,)], {}, "broadcast"),
        ([(1, 3, 8), (1, 5, 8), (1, 5, 8), (1, 1, 1, 1, 5)], {}, "more than 4 axes"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, attrs, message):
    b = ModelBuilder()
    inputs = [b.input(f"x{at}", shape) for at, shape in enumerate(shapes)]
    with pytest.raises(BadDataError, match=message):
        b.build(b.attention(*inputs, scale=1.0, **{"heads": 2, **attrs}))
