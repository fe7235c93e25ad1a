"""Finds an offset in one allocation for each block.

Placing the blocks one by one, each as low as it fits, gives the least memory for some order of them.
The search for that order starts with the largest block first. After each round the blocks that ended
up highest move forward, so that the others settle around them. Effort is counted, not timed, and the
random numbers are seeded: the same blocks always get the same offsets.
"""

import heapq
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import islice

from nnsched.memory.blocks import Block, lower_bound
from nnsched.memory.preference import round_up

_Span = tuple[int, int]
"""The first byte, and the one after the last."""

_MAX_ROUNDS = 100
_EFFORT = 2_000_000
"""Looks at a neighbour, over all rounds."""
_EFFORT_PER_BLOCK = 10
"""What placing a block costs beyond those looks."""
_GAPS_TRIED = 256


def find_offsets(blocks: Sequence[Block]) -> list[int]:
    # Every offset is a multiple of the least alignment. Rounding sizes to it wastes nothing between
    # blocks, and gives a lower bound that can be reached.
    grain = min((block.preference.alignment for block in blocks), default=1)
    blocks = [
        Block(round_up(each.padded_size, grain), each.first, each.last, each.preference) for each in blocks
    ]
    looks = 2 * _count_overlaps(blocks)
    if looks > max(_EFFORT // 8, 64 * len(blocks)):  # So crowded that a round takes quadratic time.
        return _allocate_in_time_order(blocks)
    rounds = _EFFORT // (1 + looks + _EFFORT_PER_BLOCK * len(blocks))
    return _search(blocks, min(max(rounds, 1), _MAX_ROUNDS))


def _search(blocks: Sequence[Block], rounds: int) -> list[int]:
    bound, neighbours, chance = lower_bound(blocks), _neighbours(blocks), random.Random(0)
    urgency = [float(block.size) for block in blocks]
    best: list[_Span] = []
    least = math.inf
    for _ in range(rounds):
        spans = _place(blocks, neighbours, sorted(range(len(blocks)), key=urgency.__getitem__, reverse=True))
        if (size := max((end for _, end in spans), default=0)) < least:
            best, least = spans, size
        if least <= bound:
            break
        for index, (_, end) in enumerate(spans):
            if 2 * end > bound + least:
                urgency[index] *= 1 + chance.random()
    return [start for start, _ in best]


def _place(blocks: Sequence[Block], neighbours: Sequence[list[int]], order: Iterable[int]) -> list[_Span]:
    spans = [(0, 0)] * len(blocks)  # Empty, and so in nobody's way, until the block is placed.
    for index in order:
        size, alignment, offset = blocks[index].size, blocks[index].preference.alignment, 0
        for start, end in sorted(map(spans.__getitem__, neighbours[index])):
            if end > offset:
                if start >= offset + size:
                    break
                offset = end + -end % alignment
        spans[index] = offset, offset + size
    return spans


def _in_time_order(blocks: Sequence[Block]) -> list[int]:
    return sorted(range(len(blocks)), key=lambda index: (blocks[index].first, -blocks[index].size))


def _count_overlaps(blocks: Sequence[Block]) -> int:
    """The pairs of blocks that are live together: all pairs, less those where one ends first."""
    firsts = sorted(block.first for block in blocks)
    return math.comb(len(blocks), 2) - sum(len(firsts) - bisect_right(firsts, block.last) for block in blocks)


def _neighbours(blocks: Sequence[Block]) -> list[list[int]]:
    """For each block, the others that are live during its life."""
    neighbours: list[list[int]] = [[] for _ in blocks]
    live: list[int] = []
    for index in _in_time_order(blocks):
        live = [other for other in live if blocks[other].last >= blocks[index].first]
        for other in live:
            neighbours[other].append(index)
        neighbours[index] += live
        live.append(index)
    return neighbours


def _allocate_in_time_order(blocks: Sequence[Block]) -> list[int]:
    """As a heap allocator would: each block takes the lowest gap at its birth, and frees it at its death."""
    offsets = [0] * len(blocks)
    gaps = [(0, 1 + sum(block.size + block.preference.alignment for block in blocks))]
    live: list[tuple[int, _Span]] = []
    for index in _in_time_order(blocks):
        while live and live[0][0] < blocks[index].first:
            _release(gaps, *heapq.heappop(live)[1])
        if blocks[index].size:
            span = _claim(gaps, blocks[index].size, blocks[index].preference.alignment)
            heapq.heappush(live, (blocks[index].last, span))
            offsets[index] = span[0]
    return offsets


def _claim(gaps: list[_Span], size: int, alignment: int) -> _Span:
    """The last gap holds whatever the others cannot."""
    lowest = enumerate(islice(gaps, _GAPS_TRIED))
    at = next((at for at, (start, end) in lowest if round_up(start, alignment) + size <= end), len(gaps) - 1)
    start, end = gaps[at]
    offset = round_up(start, alignment)
    gaps[at : at + 1] = [(low, high) for low, high in ((start, offset), (offset + size, end)) if low < high]
    return offset, offset + size


def _release(gaps: list[_Span], start: int, end: int) -> None:
    at = bisect_left(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
