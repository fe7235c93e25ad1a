import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import ones, plain_type, run_all

INT32 = plain_type(np.int32)


def with_indices(kind, data, **attrs):
    return [each.tolist() for each in run_all(kind, data, to=[INT32, INT32], **attrs)]


def test_ties_go_to_the_higher_index_unless_asked():
    data = [[5, -(2**31), 7, 5], [1, 1, 1, 1]]
    values = [[7, 5, 5], [1, 1, 1]]
    assert with_indices("TOPK_V2", data, k=3) == [values, [[2, 3, 0], [3, 2, 1]]]
    assert with_indices("TOPK_V2", data, k=3, lower_index_first=True) == [values, [[2, 0, 3], [0, 1, 2]]]


@pytest.mark.parametrize("k", [-1, 3])
def test_k_must_fit_the_last_axis(k):
    with pytest.raises(BadDataError, match=f"no {k} largest"):
        with_indices("TOPK_V2", [1, 2], k=k)


def test_where_lists_coordinates_in_row_order():
    def where(condition):
        return run_all("WHERE", condition, to=[plain_type(np.int64)])[0]

    assert where([[False, True], [True, False]]).tolist() == [[0, 1], [1, 0]]
    assert where([0.0, -2.0, np.nan]).tolist() == [[1], [2]]
    assert where(ones(2, 2) < 0).shape == (0, 2)


def test_unique_keeps_the_order_of_first_appearance():
    assert with_indices("UNIQUE", [7, 3, 7, 9, 1, 3]) == [[7, 3, 9, 1], [0, 1, 0, 2, 3, 1]]
    assert with_indices("UNIQUE", np.zeros(0, np.int32)) == [[], []]
