"""A kernel's arguments: a NamedTuple in Python and in numba, and a row of 8-byte words between them."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

Address = Annotated[int, "address"]
"""A buffer's number, shifted left by BUFFER_SHIFT, plus an offset. The kernel sees the real address."""

BUFFER_SHIFT = 32
NULL, SCRATCH = 0, 1 << BUFFER_SHIFT
"""Buffer 0 stands for none, and buffer 1 is the memory of whichever thread runs the kernel."""


@dataclass(frozen=True)
class Layout:
    fields: tuple[object, ...]
    """int, float or Address, with nested records spread out."""
    words: struct.Struct
    addresses: tuple[int, ...]


def is_record(annotation: object) -> bool:
    return hasattr(annotation, "_fields")


@cache
def layout_of(record: type) -> Layout:
    fields: list[object] = []
    for annotation in record.__annotations__.values():
        fields += layout_of(annotation).fields if is_record(annotation) else [annotation]
    words = struct.Struct("=" + "".join("d" if field is float else "q" for field in fields))
    return Layout(tuple(fields), words, tuple(at for at, field in enumerate(fields) if field == Address))


def flatten(record: Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    for value in record:
        if isinstance(value, tuple):
            values += flatten(value)
        else:
            values.append(value)
    return values
