"""The packing problem: blocks with lifetimes go into bins, each of which is one allocation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnsched.memory.preference import MemoryPreference

ANYWHERE = MemoryPreference(1, 1)


@dataclass(frozen=True, slots=True)
class Block:
    size: int
    first: int
    last: int
    """It is live from `first` to `last`, both included."""
    preference: MemoryPreference = ANYWHERE


@dataclass(frozen=True, slots=True)
class Bin:
    size: int
    offsets: Mapping[int, int]
    """By the block's position in the list that was packed."""


Strategy = Callable[[Sequence[Block]], list[Bin]]
