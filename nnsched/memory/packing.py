"""Strategies that share memory between blocks."""

from bisect import bisect_left
from collections.abc import Sequence

from nnsched.memory.blocks import Bin, Block, Strategy
from nnsched.memory.offsets import find_offsets


def strategy_for(multi_axis: bool) -> Strategy:
    """The best strategy for a device, by whether blocks that are live together may share a bin."""
    return pack_multi_axis if multi_axis else pack_single_axis


def pack_constant(blocks: Sequence[Block]) -> list[Bin]:
    """Arm NN's ConstantMemoryStrategy: nothing is shared."""
    return [Bin(block.padded_size, {index: 0}) for index, block in enumerate(blocks)]


def pack_single_axis(blocks: Sequence[Block]) -> list[Bin]:
    """Arm NN's SingleAxisPriorityList: largest first, each into the first bin that is free all its life."""
    bins: list[list[tuple[int, int, int]]] = []  # The (first, last, index) of each tenant, in order.
    for index in sorted(range(len(blocks)), key=lambda index: -blocks[index].padded_size):
        block = blocks[index]
        for tenants in bins:
            later = bisect_left(tenants, (block.last + 1,))
            if later == 0 or tenants[later - 1][1] < block.first:
                tenants.insert(later, (block.first, block.last, index))
                break
        else:
            bins.append([(block.first, block.last, index)])
    groups = ([index for *_, index in tenants] for tenants in bins)
    return [
        Bin(max(blocks[index].padded_size for index in group), dict.fromkeys(group, 0)) for group in groups
    ]


def pack_multi_axis(blocks: Sequence[Block]) -> list[Bin]:
    """One bin, in which blocks that are live together lie at different offsets."""
    offsets = find_offsets(blocks)
    ends = [offset + block.padded_size for offset, block in zip(offsets, blocks, strict=True)]
    return [Bin(max(ends), dict(enumerate(offsets)))] if blocks else []
