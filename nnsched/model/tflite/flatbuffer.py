"""Reads FlatBuffers tables without trusting a single offset or length."""

import struct
from collections.abc import Iterator
from typing import Any

from nnsched.core.errors import BadDataError

_SCALARS = {code: struct.Struct(f"<{code}") for code in "?bBHiIqQf"}
_TABLE_BYTES = 8
"""The least that a table takes: the offset that leads to it, and the one to its vtable."""
_SHARING = 8
"""How many times over a file may be decoded. Offsets can be shared, so a small one could go on for ever."""


class FlatBuffer:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = memoryview(data)
        self._allowance = _SHARING * len(data)

    @property
    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def span(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self._data):
            raise BadDataError(
                f"the file is truncated or damaged: it refers to bytes {start:,} to {start + size:,}, "
                f"but has {len(self._data):,}"
            )
        return self._data[start : start + size]

    def scalar(self, position: int, code: str) -> Any:
        layout = _SCALARS[code]
        return layout.unpack(self.span(position, layout.size))[0]

    def follow(self, position: int) -> int:
        return position + int(self.scalar(position, "I"))

    def charge(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise BadDataError("the file is damaged: its parts refer to the same bytes over and over")


class Table:
    """Fields are numbered by slot, and typed by `struct`'s codes. A vector that is absent is empty."""

    __slots__ = ("_file", "_position", "_vtable", "_vtable_size")

    def __init__(self, file: FlatBuffer, position: int) -> None:
        file.charge(_TABLE_BYTES)
        self._file, self._position = file, position
        self._vtable: int = position - file.scalar(position, "i")
        self._vtable_size: int = file.scalar(self._vtable, "H")

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        field = self._field(slot)
        return default if field is None else self._file.scalar(field, code)

    def table(self, slot: int) -> "Table | None":
        field = self._field(slot)
        return None if field is None else Table(self._file, self._file.follow(field))

    def tables(self, slot: int) -> Iterator["Table"]:
        start, content = self._vector(slot, 4)
        return (Table(self._file, self._file.follow(start + at)) for at in range(0, len(content), 4))

    def count(self, slot: int) -> int:
        """The length of a vector of tables."""
        return len(self._vector(slot, 4)[1]) // 4

    def slots_from(self, first: int) -> list[int]:
        """Those of the fields that are present. Writers leave out a field that is at its default."""
        slots = range(first, self._vtable_size // 2 - 2)
        self._file.charge(2 * len(slots))
        return [slot for slot in slots if self._field(slot) is not None]

    def numbers(self, slot: int, code: str = "i") -> tuple[Any, ...]:
        size = _SCALARS[code].size
        _, content = self._vector(slot, size)
        self._file.charge(len(content))
        return struct.unpack(f"<{len(content) // size}{code}", content)

    def text(self, slot: int) -> str:
        content = self.view(slot)
        self._file.charge(len(content))
        return str(content, "utf-8", "replace")

    def view(self, slot: int) -> memoryview:
        """A vector of bytes, not copied."""
        return self._vector(slot, 1)[1]

    def _field(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        offset = self._file.scalar(self._vtable + entry, "H") if entry < self._vtable_size else 0
        return self._position + offset if offset else None

    def _vector(self, slot: int, item_size: int) -> tuple[int, memoryview]:
        field = self._field(slot)
        if field is None:
            return 0, memoryview(b"")
        start = self._file.follow(field)
        return start + 4, self._file.span(start + 4, self._file.scalar(start, "I") * item_size)
