"""Checks a strategy's answer, whoever wrote the strategy."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.memory.blocks import Bin, Block


def check_packing(blocks: Sequence[Block], bins: Sequence[Bin], *, multi_axis: bool) -> None:
    """Each block is placed once, aligned and within its bin, and no two are in each other's way.

    Blocks whose bytes merely touch are not. Without `multi_axis`, any two live together in a bin are.
    """
    placings = Counter(index for each in bins for index in each.offsets)
    for index in placings:
        require(index in range(len(blocks)), f"there is no block {index}")
    for index in range(len(blocks)):
        require(placings[index] == 1, f"block {index} is placed {placings[index]} times, not once")
    for number, each in enumerate(bins):
        with concerning(f"bin {number}"):
            spans = {}
            for index, offset in each.offsets.items():
                alignment, end = blocks[index].preference.alignment, offset + blocks[index].padded_size
                require(offset % alignment == 0, f"block {index} at {offset} is not aligned to {alignment}")
                require(
                    offset >= 0 and end <= each.size, f"block {index} does not lie within {each.size} bytes"
                )
                spans[index] = (offset, end) if multi_axis else (0, 1)
            _check_apart(
                blocks, ((start, end, index) for index, (start, end) in spans.items() if start < end)
            )


def _check_apart(blocks: Sequence[Block], spans: Iterable[tuple[int, int, int]]) -> None:
    """The live spans are kept in order of address, so a new one can only meet its two neighbours."""
    live: list[tuple[int, int, int]] = []
    deaths: list[tuple[int, tuple[int, int, int]]] = []
    for span in sorted(spans, key=lambda span: blocks[span[2]].first):
        start, end, index = span
        while deaths and deaths[0][0] < blocks[index].first:
            del live[bisect_left(live, heapq.heappop(deaths)[1])]
        at = bisect_left(live, span)
        for low, high, other in live[max(at - 1, 0) : at + 1]:
            if low < end and start < high:
                raise BadDataError(f"blocks {other} and {index} overlap at time {blocks[index].first}")
        live.insert(at, span)
        heapq.heappush(deaths, (blocks[index].last, span))
