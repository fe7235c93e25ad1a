import numpy as np
import pytest

from nnsched.devices.hosting.convoys import Order
from nnsched.devices.hosting.parcels import MOST_PIECES, PIECE_BYTES, unwrapped, wrapped


@pytest.mark.parametrize(("size", "count"), [(0, 1), (PIECE_BYTES, 3), (MOST_PIECES * PIECE_BYTES, 1)])
def test_runs_arrive_whole_in_small_pieces_or_in_one_large(size, count):
    tensors = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    parts = wrapped([Order(number, (), [each, None], [None]) for number, each in enumerate(tensors)])
    assert len(parts) == count
    assert count == 1 or max(map(len, parts)) <= PIECE_BYTES
    for number, order in zip(range(2), unwrapped(parts), strict=True):
        assert (order.number, order.inputs[1]) == (number, None)
        np.testing.assert_array_equal(order.inputs[0], tensors[number])
