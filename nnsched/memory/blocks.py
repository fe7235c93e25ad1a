"""The packing problem: blocks with lifetimes go into bins, each of which is one allocation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from nnsched.core.errors import BadDataError
from nnsched.memory.preference import MemoryPreference, round_up

ANYWHERE = MemoryPreference(1, 1)


@dataclass(frozen=True, slots=True)
class Block:
    size: int
    first: int
    last: int
    """It is live from `first` to `last`, both included."""
    preference: MemoryPreference = ANYWHERE

    def __post_init__(self) -> None:
        if self.size < 0 or self.last < self.first:
            raise BadDataError(f"a block cannot have {self.size} bytes from {self.first} to {self.last}")

    @property
    def padded_size(self) -> int:
        return round_up(self.size, self.preference.padding)


@dataclass(frozen=True, slots=True)
class Bin:
    """It must start at the largest alignment among its blocks."""

    size: int
    offsets: Mapping[int, int]
    """By the block's position in the list that was packed."""


Strategy = Callable[[Sequence[Block]], list[Bin]]


def lower_bound(blocks: Sequence[Block]) -> int:
    """The most bytes live at once, padding included. No strategy needs fewer."""
    births = ((block.first, block.padded_size) for block in blocks)
    deaths = ((block.last + 1, -block.padded_size) for block in blocks)
    return max(accumulate(change for _, change in sorted((*births, *deaths))), default=0)
