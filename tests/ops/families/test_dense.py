import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import cost, level, ones, quantized, run


def test_a_dense_layer_flattens_its_input_unless_it_keeps_dims():
    data, weights = ones(2, 3, 4), ones(5, 4)
    assert run("FULLY_CONNECTED", data, weights).shape == (6, 5)
    assert run("FULLY_CONNECTED", data, weights, keep_dims=True).shape == (2, 3, 5)
    assert run("FULLY_CONNECTED", data, ones(5, 12)).tolist() == [[12] * 5] * 2
    assert run("FULLY_CONNECTED", ones(0, 4), weights).shape == (0, 5)


def test_hybrid_weights_meet_unrounded_inputs():
    weights = quantized([[2, 4], [1, -1]], np.int8, [0.5, 4])
    assert run("FULLY_CONNECTED", [[0.125, 100.0]], weights, [1.0, 0.0]).tolist() == [[201.125, -399.5]]
    assert run("BATCH_MATMUL", [[0.125, 100.0]], weights, adj_y=True).tolist() == [[200.125, -399.5]]


def test_integer_products_are_exact():
    assert run("BATCH_MATMUL", [[4097, 1]], [[4097], [2]]).tolist() == [[4097**2 + 2]]


@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
def test_batches_broadcast(adj_x, adj_y):
    random = np.random.default_rng(0)
    x, y = random.integers(-9, 9, (2, 1, 3, 4), np.int32), random.integers(-9, 9, (5, 4, 6), np.int32)
    result = run("BATCH_MATMUL", x.mT if adj_x else x, y.mT if adj_y else y, adj_x=adj_x, adj_y=adj_y)
    np.testing.assert_array_equal(result, np.einsum("aik,bkj->abij", x[:, 0], y))


def test_levels():
    data, per_channel = quantized([[1]], np.int8, 0.5), quantized([[1]], np.int8, [0.5])
    assert level("FULLY_CONNECTED", data, data, [0]) == 4
    assert level("FULLY_CONNECTED", data, per_channel, [0]) is None
    assert level("FULLY_CONNECTED", [[1.0]], data, [0.0]) is None
    assert level("FULLY_CONNECTED", ones(1, 1, 1), ones(1, 1), keep_dims=True) is None
    assert level("FULLY_CONNECTED", ones(1), ones(1, 1)) is None
    assert level("BATCH_MATMUL", ones(2, 1, 1), ones(2, 1, 1)) == 6
    assert level("BATCH_MATMUL", ones(2, 1, 1), ones(1, 1)) is None


def test_work_counts_multiply_adds():
    assert cost("FULLY_CONNECTED", ones(2, 3), ones(5, 3)) == 30
    assert cost("BATCH_MATMUL", ones(7, 2, 3), ones(3, 5)) == 210


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "message"),
    [
        ("FULLY_CONNECTED", (ones(2, 3), ones(1, 4)), {}, "rows of 4"),
        ("FULLY_CONNECTED", (ones(2, 2), ones(1, 4)), {"keep_dims": True}, "rows of 4"),
        ("FULLY_CONNECTED", (ones(2, 0), ones(1, 0)), {}, "must not be empty"),
        ("FULLY_CONNECTED", (ones(1, 2), ones(3, 2), ones(2)), {}, r"bias must have shape \[3\]"),
        ("FULLY_CONNECTED", (ones(1, 1), quantized([[1]], np.int8, [1], axis=1)), {}, "along axis 0"),
        ("BATCH_MATMUL", (ones(2), ones(2, 2)), {}, "rank 2 or more"),
        ("BATCH_MATMUL", (ones(2, 3), ones(2, 3)), {}, "rows of 3 cannot be multiplied by columns of 2"),
        ("BATCH_MATMUL", (ones(2, 1, 1), ones(3, 1, 1)), {}, "do not broadcast"),
    ],
)
def test_refusals(name, inputs, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, *inputs, **attrs)
