import numpy as np
import pytest

from benchmarks.packing import read_blocks, rows_of, short_lived
from nnsched.core.errors import BadDataError
from nnsched.memory import offsets
from nnsched.memory.blocks import Bin, Block, lower_bound
from nnsched.memory.packing import pack_constant, pack_multi_axis, pack_single_axis, strategy_for
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.validation import check_packing
from tests.data import data_path

ARM = ["fsrcnn", "inceptionv4", "deepspeechv1", "resnetv2", "yolov3", "mobilebert", "ssd_mobilenetv2"]


def packed_size(blocks, strategy=pack_multi_axis):
    bins = strategy(blocks)
    check_packing(blocks, bins, multi_axis=strategy is pack_multi_axis)
    return sum(each.size for each in bins)


def published(name):
    (row,) = [row for row in rows_of(data_path("memory-blocks", "index.csv")) if row["file"] == f"{name}.csv"]
    return read_blocks(data_path("memory-blocks", row["file"])), row


def random_blocks(seed, count, longest):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, [300, count, longest, 8, 7], (count, 5)).tolist()
    return [Block(size, at, at + life, MemoryPreference(1 << a, 1 << p)) for size, at, life, a, p in rows]


@pytest.fixture
def rounds(monkeypatch):
    """Has an entry for each round of the search."""
    seen, place = [], offsets._place
    monkeypatch.setattr(offsets, "_place", lambda *arguments: seen.append(1) or place(*arguments))
    return seen


def test_the_strategies_on_a_small_list():
    blocks = [Block(100, 0, 1), Block(30, 1, 2), Block(40, 2, 3), Block(50, 2, 2)]
    assert lower_bound(blocks) == 130
    assert packed_size(blocks, pack_constant) == 220
    assert strategy_for(False)(blocks) == [Bin(100, {0: 0, 3: 0}), Bin(40, {2: 0}), Bin(30, {1: 0})]
    assert packed_size(blocks, strategy_for(True)) == 130


@pytest.mark.parametrize("strategy", [pack_constant, pack_single_axis, pack_multi_axis])
@pytest.mark.parametrize(("count", "longest"), [(1, 1), (30, 4), (30, 30), (700, 700)])
def test_preferences_are_honoured_and_the_answer_never_varies(strategy, count, longest):
    assert strategy([]) == []
    for seed in range(3):
        blocks = random_blocks(seed, count, longest)
        assert packed_size(blocks, strategy) >= lower_bound(blocks)
        assert strategy(blocks) == strategy(blocks)


def test_chains_with_shortcuts_reach_the_bound_in_a_few_rounds(rounds):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rows = enumerate(rng.integers([1, 1], [9000, 5], (100, 2)).tolist())
        preference = MemoryPreference(64, 64 if seed % 2 else 1)
        blocks = [Block(size, at, at + (1 if at % 4 else life), preference) for at, (size, life) in rows]
        rounded = [Block(block.size, block.first, block.last, MemoryPreference(64, 64)) for block in blocks]
        assert packed_size(blocks) <= lower_bound(rounded)
    assert len(rounds) < 30 * 6


def test_effort_is_bounded_however_many_blocks_there_are(rounds):
    assert packed_size([Block(8, 0, 1)] * 10_000) == 80_000
    assert not rounds
    blocks = short_lived(10_000)
    assert packed_size(blocks) <= 1.02 * lower_bound(blocks)
    assert len(rounds) <= 15


@pytest.mark.parametrize("name", ARM)
def test_arms_lists(name):
    blocks, row = published(f"armnn-{name}")
    assert lower_bound(blocks) == int(row["lower_bound"])
    assert packed_size(blocks, pack_constant) == int(row["constant_memory"])
    assert packed_size(blocks, pack_single_axis) == int(row["single_axis_priority_list"])
    assert packed_size(blocks) <= 1.02 * int(row["lower_bound"])


@pytest.mark.parametrize("name", "ABCDEFGHIJK")
def test_minimallocs_lists(name):
    blocks, row = published(f"minimalloc-{name}")
    assert packed_size(blocks) < int(row["first_fit_offsets"])


PAIR = [Block(10, 0, 1, MemoryPreference(4, 4)), Block(4, 1, 2)]


def test_blocks_that_touch_do_not_overlap():
    bins = [Bin(16, {0: 0, 1: 12})]
    check_packing(PAIR, bins, multi_axis=True)
    with pytest.raises(BadDataError, match="blocks 0 and 1 overlap at time 1"):
        check_packing(PAIR, bins, multi_axis=False)


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ([Bin(99, {0: 0, 1: 11})], "bin 0: blocks 0 and 1 overlap"),
        ([Bin(99, {0: 4, 1: 1})], "blocks 0 and 1 overlap"),
        ([Bin(15, {0: 0, 1: 12})], "block 1 does not lie within 15"),
        ([Bin(99, {0: 4, 1: -4})], "block 1 does not lie within"),
        ([Bin(99, {0: 6, 1: 0})], "not aligned to 4"),
        ([Bin(99, {0: 0})], "block 1 is placed 0 times"),
        ([Bin(99, {0: 0, 1: 12}), Bin(99, {1: 0})], "block 1 is placed 2 times"),
        ([Bin(99, {0: 0, 1: 12, -1: 40})], "no block -1"),
    ],
)
def test_the_validator_names_each_fault(bins, message):
    with pytest.raises(BadDataError, match=message):
        check_packing(PAIR, bins, multi_axis=True)


def test_a_block_cannot_end_before_it_starts():
    with pytest.raises(BadDataError, match="from 2 to 1"):
        Block(4, 2, 1)
