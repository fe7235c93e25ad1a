"""Collects kernel calls into commands. The same rules use it for fixed sizes and for open ones."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nnsched.graph.sizes import (
    Algebra,
    clamped,
    divide_up,
    identity_of,
    is_fixed,
    larger,
    less,
    smaller,
    surely,
)
from nnsched.graph.types import Array
from nnsched.kernels.cpu.commands import FIRST_ARGUMENT, Failure
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.native import journal
from nnsched.kernels.cpu.native.moving import Axis, Copy, copy
from nnsched.kernels.cpu.tasks import Assign, Each, Series, Step, Task, when
from nnsched.kernels.lowering.constants import Constant, Deferred
from nnsched.kernels.lowering.in_place import InPlace
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import BUFFER_SHIFT, NULL, SCRATCH, Address
from nnsched.memory.preference import round_up

HANDOVER_CYCLES = 6_000
"""What it costs to share a command between threads: the signals, and data moving between caches."""
TASK_CYCLES = 400_000
"""Urgent work waits for the end of a task, so none should take much longer than this."""


@dataclass(eq=False)
class Label:
    position: int = -1


@dataclass(frozen=True)
class Need:
    """Memory that a task uses. Its size may depend on the indices of the loops around it."""

    size: int
    is_table: bool
    loops: tuple[tuple[int, int], ...]
    """The index and the count of each, from the outermost."""


@dataclass(eq=False)
class Command:
    tasks: Sequence[Task | Series]
    cycles: int
    count: int | None = None
    """If only a run will know how many tasks there are, then one stands for them all."""
    condition: Address = NULL
    """The command is followed by `otherwise` if the byte at this address is zero."""
    otherwise: Label | None = None


@dataclass
class Listing:
    """All that has been assembled. Buffers go by their numbers."""

    algebra: Algebra
    task: int
    """The symbol for a task's number in its command."""
    tables: int
    """The symbol for the offset in the scratch at which the tables start."""
    buffer_count: int = 0
    commands: list[Command] = field(default_factory=list)
    sizes: dict[int, int] = field(default_factory=dict)
    constants: dict[Constant, int] = field(default_factory=dict)
    arrays: dict[int, tuple[Sequence[int], int]] = field(default_factory=dict)
    """Buffers that hold sizes: those, and the bytes that each takes."""
    variables: dict[int, int] = field(default_factory=dict)
    """Buffers that hold a symbol to which tasks assign."""
    needs: list[Need] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)
    """By the identity of the call."""
    guards: list[int] = field(default_factory=list)
    in_place: tuple[InPlace, ...] = ()
    room: int = 0
    """The symbol for how many rows a growing tensor has room for, which is 0 if it has just its own."""
    journal_bytes: int = journal.HEADER_BYTES


class Assembler:
    """Addresses name buffers, so a buffer's lifetime follows from the calls that mention it.

    Any integer that it takes may be a `Size`. Where a count is one, the function for each item is called
    only once, with a symbol for the item's number.
    """

    def __init__(self, context: Context, arguments: int, algebra: Algebra, pause: Callable[[], None]) -> None:
        """`pause` lets other threads run, and raises if the result is no longer wanted."""
        self.context, self.threads, self.pause = context, context.threads, pause
        self._local = partial(algebra.symbol, 0, is_local=True)
        self.listing = Listing(algebra, self._local(), self._local(), FIRST_ARGUMENT + arguments)
        self._indices: list[int] = []
        """One for each depth of loops, so that the arithmetic of like commands is done only once."""
        self._loops: tuple[tuple[int, int], ...] = ()
        self._table_bytes = 0
        self._arrays: dict[Hashable, Address] = {}
        self._condition = 1

    def _number(self) -> int:
        self.listing.buffer_count += 1
        return self.listing.buffer_count - 1

    def buffer(self, size: int) -> Address:
        """Memory in the run's arena."""
        self.listing.sizes[number := self._number()] = size
        return number << BUFFER_SHIFT

    def scratch(self, size: int) -> Address:
        """Memory that is the thread's own, until the end of the task."""
        self.listing.needs.append(Need(size, False, self._loops))
        return SCRATCH

    def table(self, size: int) -> Address:
        """More of the thread's own memory, apart from the scratch and from the task's other tables."""
        start, self._table_bytes = self._table_bytes, self._table_bytes + size
        self.listing.needs.append(Need(self._table_bytes, True, self._loops))
        return SCRATCH + self.listing.tables + start

    def constant(
        self, key: Hashable, make: Callable[[], Array | Deferred], *sources: Array | None
    ) -> Address:
        constant, known = self.context.constants.get(key, sources, make), self.listing.constants
        if constant not in known:
            known[constant] = self._number()
        return known[constant] << BUFFER_SHIFT

    def numbers(self, values: Sequence[Any] | Array, dtype: str = "int32") -> Address:
        """A small array that stays the same throughout a run."""
        if isinstance(values, np.ndarray) or is_fixed(*values):
            array = np.asarray(values, dtype)
            return self.constant(array.tobytes(), lambda: array)
        if (key := (dtype, *map(identity_of, values))) not in self._arrays:
            self.listing.arrays[number := self._number()] = values, np.dtype(dtype).itemsize
            self._arrays[key] = number << BUFFER_SHIFT
        return self._arrays[key]

    def fallible(self, call: Call, failure: Failure) -> Call:
        self.listing.failures[id(call)] = failure
        return call

    def each(self, count: int, make: Callable[[int], Task]) -> list[Step]:
        """The steps for each number below `count`, one after another."""
        if is_fixed(count):
            return [step for at in range(count) for step in self._item(make, at)]
        while len(self._indices) <= len(self._loops):
            self._indices.append(self._local())
        index = self._indices[len(self._loops)]
        return [Each(index, count, self._item(make, index, (index, count)))]

    def _item(self, make: Callable[[int], Task], at: int, *loop: tuple[int, int]) -> Task:
        outer = self._loops, self._table_bytes
        self._loops += loop
        steps = make(at)
        self._loops, self._table_bytes = outer
        return steps

    def command(self, tasks: Sequence[Task | Series], cycles: float) -> None:
        """Its tasks may run in any order."""
        if not surely(self._condition):
            tasks = [when(self._condition, partial(list, task)) for task in tasks]
        if tasks := [task for task in tasks if task]:
            self.listing.commands.append(Command(tasks, _whole(cycles)))
        self._table_bytes = 0
        self.pause()

    def grid(self, count: int, cycles: float, make: Callable[[int], Task]) -> None:
        """A command with a task for each number below `count`."""
        if is_fixed(count):
            self.command([self._item(make, at) for at in range(count)], cycles)
            return
        count, task = count * self._condition, self.listing.task
        if steps := when(less(0, count), lambda: self._item(make, task, (task, count))):
            self.listing.commands.append(Command([steps], _whole(cycles), larger(count, 1)))

    def task_count(self, cycles: float) -> int:
        """As many as pay, and enough for each to be short."""
        count = clamped(_whole(cycles) // (2 * HANDOVER_CYCLES), 1, self.threads)
        return count * larger(divide_up(_whole(cycles), count * TASK_CYCLES), 1)

    def share(self, extent: int, cycles: float, make: Callable[[int, int], Task], step: int = 1) -> None:
        """A command that cuts the numbers below `extent` into parts, at multiples of `step`."""
        size = larger(round_up(divide_up(extent, self.task_count(cycles)), step), 1)
        self.grid(
            divide_up(extent, size), cycles, lambda at: make(at * size, smaller(at * size + size, extent))
        )

    def share_items(self, count: int, cycles: float, make: Callable[[int], Task]) -> None:
        """As `share`, for items that each have calls of their own."""
        self.share(count, cycles, lambda start, stop: self.each(stop - start, lambda at: make(start + at)))

    @contextmanager
    def only_if(self, condition: int) -> Iterator[None]:
        """The commands that are added inside do nothing in a run for which the condition is 0, and not 1."""
        outer, self._condition = self._condition, self._condition * condition
        yield
        self._condition = outer

    def place(self, label: Label) -> Label:
        label.position = len(self.listing.commands)
        return label

    def jump(self, label: Label, unless: Address | None = None, after: Task = ()) -> None:
        condition = self.numbers([0]) if unless is None else unless
        if not is_fixed(condition):  # The scheduler reads only fixed addresses.
            condition, source = self.buffer(1), condition
            after = [*after, copy(Copy(condition, source, 1, *[Axis(1, 0, 0)] * 3), 1)]
        self.listing.commands.append(Command([after], 0, None, condition, label))

    def repeat(self, count: int, emit: Callable[[int], None]) -> None:
        """Has `emit` add the commands for each number below `count`."""
        if is_fixed(count):
            for at in range(count):
                emit(at)
            return
        (index, _), (proceed, flag), end = self._variable(), self._variable(), Label()
        self.listing.commands.append(Command([[Assign(index, 0)]], 0))
        head = self.place(Label())
        self.jump(end, flag, [Assign(proceed, less(index, count))])
        emit(index)
        for command in itertools.islice(self.listing.commands, head.position, None):
            command.cycles *= count
        self.jump(head, None, [Assign(index, index + 1)])
        self.place(end)

    def _variable(self) -> tuple[int, Address]:
        self.listing.variables[number := self._number()] = symbol = self._local()
        return symbol, number << BUFFER_SHIFT


def _whole(cycles: Any) -> int:
    return int(cycles) if is_fixed(cycles) else cycles
