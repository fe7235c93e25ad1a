"""Packed weights and index tables, which all the command buffers of one model share."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple, TypeVar

import numpy as np

from nnsched.core import spill
from nnsched.graph.types import Array
from nnsched.memory import pages
from nnsched.memory.preference import round_up

_LARGE_BYTES = 4 << 20
_Result = TypeVar("_Result")


class Deferred(NamedTuple):
    """Bytes that are written straight to their final place, so that they never exist twice."""

    nbytes: int
    fill: Callable[[Array], None]
    """It is given zeros."""


@dataclass(eq=False)
class Constant:
    data: Array
    sources: tuple[Array | None, ...]
    """Kept alive, since their addresses are part of the key."""
    is_settled: bool = False
    fill: Callable[[Array], None] | None = None
    """Until it is called, the data only has the right size."""


def memory_of(array: Array | None) -> Hashable:
    """The same for equal views of one memory, as tied weights are."""
    return None if array is None else (pages.address_of(array), array.shape, array.strides, array.dtype)


def once_for_each_array(function: Callable[[Array], _Result]) -> Callable[[Array], _Result]:
    """Remembers the result for a constant as long as that lives."""
    known: dict[int, _Result] = {}

    @wraps(function)
    def remembering(array: Array) -> _Result:
        if id(array) not in known:
            known.setdefault(id(array), function(array))
            weakref.finalize(array, known.pop, id(array), None)
        return known[id(array)]

    return remembering


def _is_read_in_place(array: Array) -> bool:
    """Of a large table, only the rows that runs look up then take memory."""
    return array.nbytes >= _LARGE_BYTES and array.flags.c_contiguous and spill.is_spilled(array)


class Constants:
    """Each lives as long as some command buffer uses it."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[tuple[Hashable, ...], Constant] = (
            weakref.WeakValueDictionary()
        )

    def has(self, key: Hashable, sources: tuple[Array | None, ...]) -> bool:
        return (key, *map(memory_of, sources)) in self._known

    def by_key(self) -> list[tuple[Hashable, Constant]]:
        return [(key[0], constant) for key, constant in list(self._known.items())]

    def adopt(self, constants: Iterable[tuple[Hashable, Constant]]) -> None:
        """Takes in what `by_key` gave in another process."""
        self._known.update(((key, *map(memory_of, each.sources)), each) for key, each in constants)

    def total_bytes(self) -> int:
        return sum(constant.data.nbytes for constant in list(self._known.values()))

    def get(
        self, key: Hashable, sources: tuple[Array | None, ...], make: Callable[[], Array | Deferred]
    ) -> Constant:
        """`key` and `sources` must decide what `make` gives."""
        whole_key = key, *map(memory_of, sources)
        constant = self._known.get(whole_key)
        if constant is None:
            if isinstance(made := make(), Deferred):
                constant = Constant(np.broadcast_to(np.uint8(0), made.nbytes), sources, fill=made.fill)
            else:
                constant = Constant(made, sources, is_settled=_is_read_in_place(made))
            self._known[whole_key] = constant
            spill.release(*sources)
        return constant


def settle(constants: Sequence[Constant], pause: Callable[[], None]) -> None:
    """Moves the new ones into one block, in the order of use, so that prefetching runs on into the next."""
    new = [constant for constant in constants if not constant.is_settled]
    sizes = [round_up(constant.data.nbytes, pages.ALIGNMENT) for constant in new]
    free = pages.allocate(sum(sizes))
    for constant, size in zip(new, sizes, strict=True):
        pause()
        data = constant.data
        place = free[: data.nbytes].view(data.dtype).reshape(data.shape)
        if constant.fill:
            constant.fill(place)
        else:
            np.copyto(place, data)
        spill.release(*constant.sources)
        constant.data, constant.fill, constant.is_settled, free = place, None, True, free[size:]
