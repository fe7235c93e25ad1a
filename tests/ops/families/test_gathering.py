import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import cost, level, ones, plain_type, quantized, quantized_type, run, run_all

TABLE = np.arange(6, dtype=np.int32).reshape(2, 3)
FLOAT = plain_type(np.float32)


def test_gather_puts_the_indices_axes_in_place_of_its_axis():
    assert run("GATHER", TABLE, [[2], [0]], axis=-1).tolist() == [[[2], [0]], [[5], [3]]]
    assert run("GATHER", TABLE, np.int64(1)).tolist() == [3, 4, 5]
    assert run("GATHER", TABLE[:0], np.zeros(0, np.int32)).shape == (0, 3)


def test_gather_gives_each_batch_its_own_indices():
    assert run("GATHER", TABLE, [[2, 1], [0, 0]], axis=1, batch_dims=1).tolist() == [[2, 1], [3, 3]]
    assert run("GATHER", TABLE, [[2], [0]], axis=1, batch_dims=-1).tolist() == [[2], [3]]
    with pytest.raises(BadDataError, match="do not share"):
        run("GATHER", TABLE, [[2, 1]], axis=1, batch_dims=1)


def test_nnapi_gathers_with_plain_32_bit_indices():
    assert level("GATHER", TABLE, [1]) == 3
    assert level("GATHER", TABLE, np.array([1], np.int64)) is None
    assert level("GATHER", TABLE, [1, 1], axis=1, batch_dims=1) is None


def test_a_lookup_costs_only_what_it_reads():
    assert cost("GATHER", ones(1000, 4), [1, 2]) == 8


def test_gather_nd_addresses_elements_or_slices():
    assert run("GATHER_ND", TABLE, [[1, 2], [0, 1]]).tolist() == [5, 1]
    assert run("GATHER_ND", TABLE, [[[1]]]).tolist() == [[[3, 4, 5]]]
    with pytest.raises(BadDataError, match="do not address"):
        run("GATHER_ND", TABLE, [[0, 0, 0]])


@pytest.mark.parametrize("index", [-1, 2, 2**31 - 1])
def test_an_index_out_of_range_never_wraps(index):
    for kind, inputs in (
        ("GATHER", (TABLE, [0, index])),
        ("GATHER_ND", (TABLE, [[index, 0]])),
        ("EMBEDDING_LOOKUP", ([index], TABLE)),
    ):
        with pytest.raises(BadDataError, match=f"{index} is out of range for an extent of 2"):
            run(kind, *inputs)


def test_a_quantized_table_can_give_floats():
    by_row = quantized([[2, 4], [6, 8]], np.int8, [0.5, 2.0])
    assert run("EMBEDDING_LOOKUP", [1, 0], by_row, to=FLOAT).tolist() == [[12, 16], [1, 2]]
    assert run("EMBEDDING_LOOKUP", [0], quantized([[2, 4]], np.int8, 0.5), to=FLOAT).tolist() == [[1, 2]]
    assert level("EMBEDDING_LOOKUP", [1, 0], by_row, to=FLOAT) is None


def look_up(lookups, keys, values):
    results = run_all("HASHTABLE_LOOKUP", lookups, keys, values, to=[FLOAT, quantized_type(np.uint8, 1.0)])
    return [each.tolist() for each in results]


def test_a_hashtable_miss_gives_zeros():
    lookups, keys = [2**31 - 1, 0, -(2**31), 9], [-(2**31), 5, 9]
    assert look_up(lookups, keys, [[1.0], [2.0], [3.0]]) == [[[0], [0], [1], [3]], [0, 0, 1, 1]]
    assert look_up([1], np.zeros(0, np.int32), ones(0, 2)) == [[[0, 0]], [0]]


def test_a_hashtable_needs_sorted_keys_and_a_row_for_each():
    with pytest.raises(BadDataError, match="ascending"):
        look_up([1], [2, 1], ones(2, 1))
    with pytest.raises(BadDataError, match="2 keys"):
        look_up([1], [1, 2], ones(3, 1))
