"""Packed weights and index tables, which all the command buffers of one model share."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from nnsched.graph.types import Array
from nnsched.memory import pages
from nnsched.memory.preference import round_up


@dataclass(eq=False)
class Constant:
    data: Array
    sources: tuple[Array | None, ...]
    """Kept alive, since their identities are part of the key."""
    is_settled: bool = False


class Constants:
    """Each lives as long as some command buffer uses it."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[Hashable, Constant] = weakref.WeakValueDictionary()

    def has(self, key: Hashable, sources: tuple[Array | None, ...]) -> bool:
        return (key, *map(id, sources)) in self._known

    def total_bytes(self) -> int:
        return sum(constant.data.nbytes for constant in list(self._known.values()))

    def get(self, key: Hashable, sources: tuple[Array | None, ...], make: Callable[[], Array]) -> Constant:
        """`key` and `sources` must decide what `make` gives."""
        key = key, *map(id, sources)
        constant = self._known.get(key)
        if constant is None:
            constant = self._known[key] = Constant(make(), sources)
        return constant


def settle(constants: Sequence[Constant]) -> None:
    """Moves the new ones into one block, in the order of use, so that prefetching runs on into the next."""
    new = [constant for constant in constants if not constant.is_settled]
    sizes = [round_up(constant.data.nbytes, pages.ALIGNMENT) for constant in new]
    free = pages.allocate(sum(sizes))
    for constant, size in zip(new, sizes, strict=True):
        data = constant.data
        constant.data = free[: data.nbytes].view(data.dtype).reshape(data.shape)
        np.copyto(constant.data, data)
        constant.is_settled, free = True, free[size:]
