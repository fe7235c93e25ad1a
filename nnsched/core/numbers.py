"""Takes numpy's numbers wherever Python's are wanted."""

import numbers
from typing import TypeVar, cast

T = TypeVar("T")


def plain_number(value: T) -> T:
    """An integer as an `int`, which cannot overflow, a real as a `float`, and anything else as it is."""
    if isinstance(value, int) or not isinstance(value, numbers.Real):
        return value
    return cast(T, int(value) if isinstance(value, numbers.Integral) else float(value))


def make_fields_plain(frozen: object, *names: str) -> None:
    """For the `__post_init__` of a frozen dataclass."""
    for name in names:
        object.__setattr__(frozen, name, plain_number(getattr(frozen, name)))
