import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import ones, plain_type, quantized, run, run_all


def segment_sum(data, ids):
    return run_all("SEGMENT_SUM", data, ids, to=[plain_type(np.float32)])[0]


def test_updates_to_one_position_add_up():
    result = run("SCATTER_ND", [[2], [0], [2]], [[1, 2], [3, 4], [5, 6]], shape=(3, 2))
    assert result.tolist() == [[3, 4], [0, 0], [6, 8]]


def test_quantized_updates_add_up_as_real_values():
    updates = quantized([12, 13], np.int8, 0.5, 10)
    assert run("SCATTER_ND", [[1], [1]], updates, to=updates.type, shape=(2,)).tolist() == [10, 15]


def test_sparse_to_dense_takes_indices_of_three_ranks():
    assert run("SPARSE_TO_DENSE", 1, 5, 9, output_shape=(3,)).tolist() == [9, 5, 9]
    assert run("SPARSE_TO_DENSE", [0, 2], 5, 9, output_shape=(3,)).tolist() == [5, 9, 5]
    assert run("SPARSE_TO_DENSE", [[0, 1], [1, 0]], [5, 6], 9, output_shape=(2, 2)).tolist() == [
        [9, 5],
        [6, 9],
    ]


@pytest.mark.parametrize("index", [-1, 3])
def test_nothing_is_written_out_of_range(index):
    with pytest.raises(BadDataError, match="out of range"):
        run("SCATTER_ND", [[index]], [1], shape=(3,))
    with pytest.raises(BadDataError, match="out of range"):
        run("SPARSE_TO_DENSE", [index], 1, 0, output_shape=(3,))


def test_values_must_match_their_indices():
    with pytest.raises(BadDataError, match=r"updates must have the shape \[1, 2\]"):
        run("SCATTER_ND", [[0]], [1], shape=(3, 2))
    with pytest.raises(BadDataError, match="one or 2 values"):
        run("SPARSE_TO_DENSE", [0, 1], [1, 2, 3], 0, output_shape=(3,))


def test_segment_sum_has_a_row_for_each_segment():
    assert segment_sum([[1.0], [2.0], [4.0]], [0, 0, 1]).tolist() == [[3], [4]]
    assert segment_sum(ones(0, 2), np.zeros(0, np.int32)).shape == (0, 2)


@pytest.mark.parametrize("ids", [[1, 1], [0, -1], [0, 2**31 - 1]])
def test_segments_are_numbered_without_gaps(ids):
    with pytest.raises(BadDataError, match="start at 0"):
        segment_sum(ones(2), ids)
