"""What C holds of an object is a number that is never used twice, so a stale one is merely unknown."""

import itertools
from typing import TypeVar

from nnsched.core.errors import BadDataError

_numbers = itertools.count(0x4E4E_0000, 16)
"""They look like aligned pointers, for clients that keep tags in the low bits."""
_live: dict[int, "Handled"] = {}


class Handled:
    handle = 0

    def free(self) -> None:
        """Lets go of what it holds. If this raises, the handle stays valid."""


H = TypeVar("H", bound=Handled)


def handle_of(target: Handled) -> int:
    if not target.handle:
        target.handle = next(_numbers)
        _live[target.handle] = target
    return target.handle


def find(kind: type[H], handle: int) -> H:
    if isinstance(found := _live.get(handle), kind):
        return found
    fault = "has been freed, or never was one" if found is None else f"belongs to a {type(found).__name__}"
    raise BadDataError(f"the {kind.__name__} handle {handle:#x} {fault}")


def forget(handle: int) -> None:
    _live.pop(handle, None)
