"""A burst's state on the CPU: arrays that kernels patch, or append to, in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnsched.devices.interface import KeptState
from nnsched.graph.types import Array, Extents
from nnsched.kernels.cpu.commands import CommandBuffer
from nnsched.kernels.cpu.native import journal
from nnsched.kernels.lowering.in_place import InPlace
from nnsched.memory import pages
from nnsched.ops.movement import replaced

_LEAST_ROOM = 64


def kept_pairs(commands: CommandBuffer, carried: Mapping[int, int]) -> list[InPlace]:
    """Those that are carried. The growing ones share their room, so all of them are kept or none."""
    offered = commands.code.in_place
    pairs = [each for each in offered if carried.get(each.output) == each.input]
    if len(pairs) < len(offered) and any(each.axis is not None and each not in pairs for each in offered):
        return [each for each in pairs if each.axis is None]
    return pairs


def _leading(array: Array, shape: Extents, axis: int | None) -> Array:
    return array if axis is None else array[(slice(None),) * axis + (slice(shape[axis]),)]


class Store:
    """The memory that a burst's successive states share. Each growing array has `room` rows.

    A run writes rows beyond those of the state that it began from, which that state does not see. Whatever
    else it overwrites goes to the journal first.
    """

    def __init__(self, pairs: Sequence[InPlace], inputs: Sequence[Any], room: int) -> None:
        self.pairs, self.room, self.inputs = pairs, room, frozenset(each.input for each in pairs)
        self.arrays = [self._holding(inputs[each.input], each.axis) for each in pairs]
        self.journal = pages.allocate(journal.HEADER_BYTES)
        self.version = 0
        """That of the state which the arrays hold."""

    def _holding(self, rows: Array, axis: int | None) -> Array:
        shape = rows.shape if axis is None else replaced(rows.shape, axis, self.room)
        array = pages.aligned_empty(shape, rows.dtype)  # Spare rows cost no memory until they are written.
        _leading(array, rows.shape, axis)[...] = rows
        return array

    def enlarge(self, room: int, shapes: Sequence[Extents]) -> None:
        """Moves one array at a time, so that the state is never in memory twice. It can be tried again."""
        self.room = room
        try:
            for at, (pair, shape) in enumerate(zip(self.pairs, shapes, strict=True)):
                if pair.axis is not None:
                    self.arrays[at] = self._holding(_leading(self.arrays[at], shape, pair.axis), pair.axis)
        except MemoryError:
            self.room = 0
            raise


@dataclass(eq=False)
class CpuState(KeptState):
    store: Store
    shapes: Sequence[Extents]
    version: int

    def __post_init__(self) -> None:
        self.inputs = self.store.inputs

    def read(self) -> dict[int, Array]:
        self.restore()
        return {at: view.copy() for at, view in self._views().items()}

    def _views(self) -> dict[int, Array]:
        parts = zip(self.store.pairs, self.store.arrays, self.shapes, strict=True)
        return {pair.input: _leading(array, shape, pair.axis) for pair, array, shape in parts}

    def restore(self) -> None:
        """Undoes the run that began from this state, if there was one. Its result has not been used."""
        if self.store.version != self.version:
            journal.undo(self.store.journal)
            self.store.version = self.version

    def completed(self, given: Sequence[Array | None]) -> list[Any]:
        """The inputs, with views of the kept ones in place of None."""
        views = self._views()
        return [views.get(at) if array is None else array for at, array in enumerate(given)]

    def is_continued_by(self, given: Sequence[Array | None], pairs: Sequence[InPlace]) -> bool:
        return pairs == self.store.pairs and all(given[at] is None for at in self.inputs)

    def is_ready_for(self, commands: CommandBuffer) -> bool:
        """Whether a run of them can begin with nothing copied or undone."""
        store = self.store
        return store.version == self.version and rows_needed(commands, store.pairs) <= store.room

    def successor(self, commands: CommandBuffer) -> "CpuState":
        """The state after a run of the commands, which is about to begin."""
        store, outputs = self.store, commands.forms[commands.input_count :]
        if store.journal.nbytes < commands.journal_bytes:
            store.journal = np.empty(commands.journal_bytes, np.uint8)
        store.journal[: journal.HEADER_BYTES] = 0
        store.version += 1
        return CpuState(store, [outputs[each.output][0] for each in store.pairs], store.version)


def rows_needed(commands: CommandBuffer, pairs: Sequence[InPlace]) -> int:
    forms, first = commands.forms, commands.input_count
    return max([forms[first + output][0][axis] for output, _, axis in pairs if axis is not None], default=0)


def state_for(
    commands: CommandBuffer, pairs: Sequence[InPlace], given: Sequence[Array | None], before: CpuState | None
) -> CpuState:
    """A state that is ready for a run of the commands. Its room doubles, so copying takes linear time."""
    needed = rows_needed(commands, pairs)
    room = max(2 * needed, _LEAST_ROOM) if any(each.axis is not None for each in pairs) else 0
    if before and before.is_continued_by(given, pairs):
        if needed > before.store.room:
            before.store.enlarge(room, before.shapes)
        return before
    inputs: Sequence[Any] = before.completed(given) if before else given
    return CpuState(Store(pairs, inputs, room), [inputs[each.input].shape for each in pairs], 0)
