import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, run

TABLE = np.arange(6, dtype=np.int32).reshape(2, 3)


@pytest.mark.parametrize(
    ("kind", "attrs", "expected"),
    [
        ("TRANSPOSE", {}, [[0, 3], [1, 4], [2, 5]]),
        ("TRANSPOSE", {"perm": (-1, 0)}, [[0, 3], [1, 4], [2, 5]]),
        ("REVERSE", {"axes": (0, -1)}, [[5, 4, 3], [2, 1, 0]]),
        ("REVERSE", {"axes": ()}, [[0, 1, 2], [3, 4, 5]]),
        ("BROADCAST_TO", {"shape": (2, 2, 3)}, [[[0, 1, 2], [3, 4, 5]]] * 2),
    ],
)
def test_results_that_can_be_views_are(kind, attrs, expected):
    result = run(kind, TABLE, **attrs)
    assert result.tolist() == expected
    assert np.shares_memory(result, TABLE)


def test_tile_repeats_whole_axes():
    for multiples in ((2, 3), (1, 1), (0, 2)):
        np.testing.assert_array_equal(
            run("TILE", TABLE, multiples=multiples), np.tile(TABLE, multiples), strict=True
        )


def test_channel_shuffle_deals_from_each_group_in_turn():
    assert run("CHANNEL_SHUFFLE", TABLE.ravel(), num_groups=2).tolist() == [0, 3, 1, 4, 2, 5]
    assert run("CHANNEL_SHUFFLE", ones(0, 4), num_groups=2).shape == (0, 4)


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        ("TRANSPOSE", {"perm": (0, 0)}, "each axis once"),
        ("TRANSPOSE", {"perm": (0, 2)}, "out of range"),
        ("REVERSE", {"axes": (1, -1)}, "twice"),
        ("TILE", {"multiples": (1, -1)}, "negative"),
        ("TILE", {"multiples": (2**20, 2**20)}, "limit"),
        ("CHANNEL_SHUFFLE", {"num_groups": 0}, "equal groups"),
        ("CHANNEL_SHUFFLE", {"num_groups": 2}, "equal groups"),
        ("BROADCAST_TO", {"shape": (3,)}, "does not broadcast"),
        ("BROADCAST_TO", {"shape": (-1, 2, 3)}, "negative"),
    ],
)
def test_bad_attributes_are_refused(kind, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(kind, TABLE, **attrs)


def test_nnapi_reverses_one_axis():
    assert (level("REVERSE", TABLE, axes=(0,)), level("REVERSE", TABLE, axes=(0, 1))) == (7, None)


def test_each_sequence_is_reversed_up_to_its_length():
    assert run("REVERSE_SEQUENCE", TABLE, [2, 3], seq_dim=1).tolist() == [[1, 0, 2], [5, 4, 3]]
    assert run("REVERSE_SEQUENCE", TABLE, [2, 0, 1], seq_dim=0, batch_dim=1).tolist() == [
        [3, 1, 2],
        [0, 4, 5],
    ]
    for length in (4, -1):
        with pytest.raises(BadDataError, match=f"sequence length {length}"):
            run("REVERSE_SEQUENCE", TABLE, [2, length], seq_dim=1)
