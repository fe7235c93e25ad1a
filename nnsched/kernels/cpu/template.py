"""Commands whose sizes are still symbols. Binding them to values takes only some integer arithmetic."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from nnsched.graph.types import Array
from nnsched.kernels.cpu.commands import REGISTERS, Code, CommandBuffer, Form, FramePool
from nnsched.kernels.cpu.native.interpreter import Script, interpret
from nnsched.kernels.simd.records import BUFFER_SHIFT, SCRATCH
from nnsched.memory import pages

_MOST_SCRATCH_BYTES = 2**31
"""Tables of pixels hold offsets in 32 bits."""
_SMALL_FRAME_BYTES = 256 << 10


@dataclass(frozen=True, eq=False)
class Template:
    """Registers are named by their numbers here."""

    code: Code
    input_count: int
    registers: Array
    symbols: Mapping[int, int]
    """The register of each symbol that it needs, by the symbol's number."""
    room: int | None
    """The number of the symbol that gives growing tensors their room, if there are any."""
    prologue: Array | None
    """A script that checks the guards, and fills in the other registers."""
    local_bytes: int
    """The scratch that the scripts themselves use."""
    forms: Sequence[tuple[Sequence[int], np.dtype[Any]]]
    """The registers with the extents, and the dtype, of each distinct kind of argument."""
    form_numbers: Sequence[int]
    """Which of them each input has, and then each output."""
    totals: Sequence[int]
    """Those with the bytes of the scratch, the tables, the arena and the journal, and the cycles."""
    frames: FramePool
    _last: list[tuple[list[int], CommandBuffer]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.prologue is not None:
            _interpreter()

    @property
    def own_bytes(self) -> int:
        prologue = 0 if self.prologue is None else self.prologue.nbytes
        return self.registers.nbytes + prologue + sum(each.nbytes for each in self.code.arrays)

    def bind(self, values: Mapping[int, int], room: int = 0) -> CommandBuffer | None:
        """Gives None if the symbols' values fail a guard, or lead to sizes that are too large."""
        sizes = [room if number == self.room else values[number] for number in self.symbols]
        for known, last in self._last:
            if known == sizes:
                return last
        if commands := self._bound(sizes):
            self._last[:] = [(sizes, commands)]
        return commands

    def _bound(self, sizes: Sequence[int]) -> CommandBuffer | None:
        registers = self.registers.copy() if self.symbols or self.prologue is not None else self.registers
        for register, size in zip(self.symbols.values(), sizes, strict=True):
            registers[register] = size
        if self.prologue is not None:
            registers[REGISTERS >> BUFFER_SHIFT] = start = pages.address_of(registers)
            registers[0] = pages.address_of(self.prologue)
            record, locals_ = np.array(_PROLOGUE), np.empty(self.local_bytes, np.uint8)
            if _interpreter()(pages.address_of(record), start, pages.address_of(locals_)):
                return None
            registers[0] = registers[REGISTERS >> BUFFER_SHIFT] = 0
        words = registers.data
        scratch_bytes, table_bytes, arena_bytes, journal_bytes, cycles = (words[each] for each in self.totals)
        scratch_bytes += self.local_bytes + table_bytes
        if self.symbols and scratch_bytes > _MOST_SCRATCH_BYTES:
            return None
        distinct = [Form(tuple([words[each] for each in shape]), dtype) for shape, dtype in self.forms]
        forms = [*map(distinct.__getitem__, self.form_numbers)]
        is_small = not self.symbols and arena_bytes + self.code.threads * scratch_bytes < _SMALL_FRAME_BYTES
        frames = FramePool() if is_small else self.frames
        return CommandBuffer(
            self.code,
            registers,
            forms,
            self.input_count,
            arena_bytes,
            scratch_bytes,
            journal_bytes,
            cycles,
            frames,
        )


_PROLOGUE = Script(0, REGISTERS, SCRATCH, 0)
"""The prologue's code is at the start of buffer 0, which at other times stands for a null address."""


@cache
def _entry(address: int) -> Callable[[int, int, int], int]:
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(address)  # Giving up the GIL could cost milliseconds.


def _interpreter() -> Callable[[int, int, int], int]:
    return _entry(interpret.address(Script))
