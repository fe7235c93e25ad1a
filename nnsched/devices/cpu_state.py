"""A burst's state on the CPU: arrays that kernels patch, or append to, in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.devices.interface import KeptState
from nnsched.graph.types import Array, Extents
from nnsched.kernels.cpu.commands import FIRST_ARGUMENT, JOURNAL, Code, CommandBuffer, Form, Kept
from nnsched.kernels.cpu.native import journal
from nnsched.kernels.lowering.in_place import InPlace
from nnsched.kernels.simd.records import BUFFER_SHIFT
from nnsched.memory import pages
from nnsched.ops.movement import replaced

_LEAST_ROOM = 64


def kept_pairs(code: Code, carried: Mapping[int, int]) -> list[InPlace]:
    """The code's in-place pairs that are carried. Those that grow share one room, so all are kept or none."""
    pairs = [each for each in code.in_place if carried.get(each.output) == each.input]
    if any(each.axis is not None for each in set(code.in_place).difference(pairs)):
        return [each for each in pairs if each.axis is None]
    return pairs


def _leading(array: Array, shape: Extents, axis: int | None) -> Array:
    return array if axis is None else array[(slice(None),) * axis + (slice(shape[axis]),)]


def _holding(rows: Array, axis: int | None, room: int) -> Array:
    shape = rows.shape if axis is None else replaced(rows.shape, axis, room)
    array = pages.aligned_empty(shape, rows.dtype)  # Spare rows cost no memory until they are written.
    _leading(array, rows.shape, axis)[...] = rows
    return array


class Store:
    """The memory that a burst's successive states share. Each growing array has `room` rows.

    A run writes rows beyond those of the state that it began from, which that state does not see. Whatever
    else it overwrites goes to the journal first. Most runs find all in place and touch no array from
    Python. That would be slow, since a model's weights have just displaced them from the processor's caches.
    """

    def __init__(self, pairs: Sequence[InPlace], inputs: Sequence[Any], room: int) -> None:
        self.pairs, self.room = pairs, room
        self.inputs = dict.fromkeys(each.input for each in pairs).keys()
        self.outputs = [len(inputs) + each.output for each in pairs]
        """Their positions among all the arguments."""
        self.arrays = [_holding(inputs[each.input], each.axis, room) for each in pairs]
        self._journal = np.zeros(journal.HEADER_BYTES, np.uint8)
        self._kept: Kept | None = None
        self._served: tuple[object, object] = None, None
        self.version = 0
        """That of the state which the arrays hold."""

    def enlarge(self, room: int, forms: Sequence[Form]) -> None:
        """Moves one array at a time, so that the state is never in memory twice. It can be tried again."""
        self.room, self._kept = -1, None  # No run fits until all the arrays have the same room again.
        for at, ((_, _, axis), form) in enumerate(zip(self.pairs, forms, strict=True)):
            if axis is not None:
                self.arrays[at] = _holding(_leading(self.arrays[at], form.shape, axis), axis, room)
        self.room = room

    def serves(self, code: Code, carried: Mapping[int, int]) -> bool:
        """Whether it has just the pairs that this code would keep."""
        if self._served[0] is not code or self._served[1] is not carried:
            if kept_pairs(code, carried) != self.pairs:
                return False
            self._served = code, carried
        return self.room >= 0

    def begin_run(self, journal_bytes: int) -> Kept:
        if self._journal.nbytes < journal_bytes:
            self._journal, self._kept = np.empty(journal_bytes, np.uint8), None
        if self._kept is None:
            registers = [
                JOURNAL >> BUFFER_SHIFT,
                *(FIRST_ARGUMENT + at for at in (*self.inputs, *self.outputs)),
            ]
            addresses = map(pages.address_of, (self._journal, *self.arrays, *self.arrays))
            self._kept = Kept(np.array(registers), np.array([*addresses]))
        self._journal[: journal.HEADER_BYTES] = 0
        self.version += 1
        return self._kept

    def undo_run(self) -> None:
        journal.undo(self._journal, self.arrays)
        self.version -= 1


@dataclass(eq=False)
class CpuState(KeptState):
    store: Store
    forms: Sequence[Form]
    version: int

    def __post_init__(self) -> None:
        self.inputs = self.store.inputs

    def read(self) -> dict[int, Array]:
        return {at: view.copy() for at, view in self.views().items()}

    def views(self) -> dict[int, Array]:
        """It first undoes any run that began from this state, whose result has evidently not been used."""
        if self.store.version != self.version:
            self.store.undo_run()
        parts = zip(self.store.pairs, self.store.arrays, self.forms, strict=True)
        return {pair.input: _leading(array, form.shape, pair.axis) for pair, array, form in parts}

    def standing_in(self, given: Sequence[Array | None]) -> list[Any] | None:
        """The inputs, with a form for each that is kept. None if one is given, or a run must be undone."""
        inputs: list[Any] = list(given)
        for at, form in zip(self.inputs, self.forms, strict=True):
            if inputs[at] is not None:
                return None
            inputs[at] = form
        return inputs if self.store.version == self.version else None

    def successor(self, commands: CommandBuffer) -> tuple["CpuState", Kept]:
        """The state after a run of the commands, which is about to begin, and where that finds the arrays."""
        store, kept = self.store, self.store.begin_run(commands.journal_bytes)
        return CpuState(store, [*map(commands.forms.__getitem__, store.outputs)], store.version), kept


def state_for(
    commands: CommandBuffer, pairs: Sequence[InPlace], inputs: Sequence[Any], before: CpuState | None
) -> CpuState:
    """A state with room for a run of the commands. The room doubles, so that copying takes linear time.

    `before` is given if it holds just these pairs, with the values that `inputs` have for them.
    """
    outputs = commands.forms[commands.input_count :]
    lengths = [outputs[output].shape[axis] for output, _, axis in pairs if axis is not None]
    room = max(2 * max(lengths), _LEAST_ROOM) if lengths else 0
    if before is None:
        return CpuState(Store(pairs, inputs, room), [commands.forms[each.input] for each in pairs], 0)
    if max(lengths, default=0) > before.store.room:
        before.store.enlarge(room, before.forms)
    return before
