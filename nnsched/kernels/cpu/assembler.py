"""Collects kernel calls into commands, and plans the memory that they use."""

import itertools
import math
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnsched.graph.types import Array, TensorType
from nnsched.kernels.cpu.commands import (
    FIRST_ARGUMENT,
    LOOP_TIMEOUT,
    SMALL_FRAME_BYTES,
    CommandBuffer,
    Failure,
)
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.native.scheduler import CALL_HEADER
from nnsched.kernels.lowering.constants import Constant, settle
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import BUFFER_SHIFT, NULL, SCRATCH, Address, flatten, layout_of
from nnsched.memory import pages
from nnsched.memory.blocks import Block
from nnsched.memory.preference import MemoryPreference, round_up

Task = Sequence[Call]

HANDOVER_CYCLES = 6_000
"""What it costs to share a command between threads: the signals, and data moving between caches."""
TASK_CYCLES = 1_000_000
"""Urgent work waits for the end of a task, so none should take much longer than this."""

_CACHE_LINE = MemoryPreference(pages.ALIGNMENT, pages.ALIGNMENT)


@dataclass(frozen=True)
class Series:
    """Groups of tasks, each as far from the one before in every argument as the second is from the first."""

    first: Sequence[Task]
    second: Sequence[Task]
    groups: int


def series(groups: int, tasks: Callable[[int], Sequence[Task]]) -> Sequence[Task | Series]:
    """It takes no longer to describe many groups than two."""
    if groups <= 2:
        return [task for group in range(groups) for task in tasks(group)]
    return [Series(tasks(0), tasks(1), groups)]


@dataclass(eq=False)
class Label:
    position: int = -1


@dataclass(eq=False)
class _Command:
    tasks: Sequence[Task | Series]
    cycles: float
    condition: Address = NULL
    otherwise: Label | None = None


class Assembler:
    """Addresses name buffers, so a buffer's lifetime follows from the calls that mention it."""

    def __init__(self, context: Context, arguments: int) -> None:
        self.context, self.threads = context, context.threads
        self._numbers = itertools.count(FIRST_ARGUMENT + arguments)
        self._sizes: dict[int, int] = {}
        self._constants: dict[Constant, int] = {}
        self._commands: list[_Command] = []
        self._failures: dict[int, Failure] = {}
        self._scratch_bytes = 0

    def buffer(self, size: int) -> Address:
        """Memory in the run's arena."""
        number = next(self._numbers)
        self._sizes[number] = size
        return number << BUFFER_SHIFT

    def scratch(self, size: int) -> Address:
        """Memory that is the thread's own, until the end of the task."""
        self._scratch_bytes = max(self._scratch_bytes, round_up(size, pages.ALIGNMENT))
        return SCRATCH

    def constant(self, key: Hashable, make: Callable[[], Array], *sources: Array | None) -> Address:
        constant = self.context.constants.get(key, sources, make)
        if constant not in self._constants:
            self._constants[constant] = next(self._numbers)
        return self._constants[constant] << BUFFER_SHIFT

    def numbers(self, values: Sequence[float] | Array, dtype: str = "int32") -> Address:
        """A small constant."""
        array = np.asarray(values, dtype)
        return self.constant(array.tobytes(), lambda: array)

    def command(self, tasks: Sequence[Task | Series], cycles: float) -> None:
        if tasks := [task for task in tasks if task]:
            self._commands.append(_Command(tasks, cycles))

    def share(self, extent: int, cycles: float, task: Callable[[int, int], Task], step: int = 1) -> None:
        """A command that cuts range(extent) into as many tasks as pay, at multiples of `step`."""
        count = min(self.threads, int(cycles / HANDOVER_CYCLES / 2)) or 1
        count *= math.ceil(cycles / count / TASK_CYCLES) or 1
        size = round_up(math.ceil(extent / count), step) or 1
        self.command([task(start, min(start + size, extent)) for start in range(0, extent, size)], cycles)

    def fallible(self, call: Call, failure: Failure) -> Call:
        self._failures[id(call)] = failure
        return call

    def place(self, label: Label) -> Label:
        label.position = len(self._commands)
        return label

    def jump(self, label: Label, unless: Address | None = None) -> None:
        condition = self.numbers([0]) if unless is None else unless
        self._commands.append(_Command([[]], 0, condition, label))

    def finish(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> CommandBuffer:
        self._commands.append(
            _Command([[]], 0)
        )  # For labels at the end, and command buffers with nothing to do.
        code, task_starts, failures, lifetimes = self._encode()
        settle(list(self._constants))
        bases = np.zeros(next(self._numbers), np.int64)
        for constant, number in self._constants.items():
            bases[number] = pages.address_of(constant.data)
        used = [number for number in lifetimes if number in self._sizes]
        bins = self.context.packing(
            [Block(self._sizes[number], *lifetimes[number], _CACHE_LINE) for number in used]
        )
        placed = tuple(np.array([used[block] for block in bin_.offsets], np.intp) for bin_ in bins)
        for buffers, bin_ in zip(placed, bins, strict=True):
            bases[buffers] = list(bin_.offsets.values())
        rows, tasks = _merged(self._commands, task_starts)
        origin = pages.address_of(code)
        commands = CommandBuffer(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            rows=np.array(rows, np.int64),
            tasks=np.array([*tasks, code.nbytes], np.int64) + origin,
            bases=bases,
            placed=placed,
            bin_bytes=tuple(round_up(bin_.size, pages.ALIGNMENT) for bin_ in bins),
            scratch_bytes=self._scratch_bytes,
            threads=self.threads,
            cycles=sum(command.cycles for command in self._commands),
            has_loops=LOOP_TIMEOUT >> BUFFER_SHIFT in lifetimes,
            failures={origin + offset: failure for offset, failure in failures.items()},
            owned=(code, *self._constants),
            spare_frames=self.context.spare_frames,
        )
        return replace(commands, spare_frames=[]) if commands.run_bytes < SMALL_FRAME_BYTES else commands

    def _encode(self) -> tuple[Array, list[list[int]], dict[int, Failure], dict[int, tuple[int, int]]]:
        """The calls as words, where each command's tasks start in them, and what they touch."""
        code, task_starts, failures = bytearray(), [], {}
        lifetimes: dict[int, tuple[int, int]] = {}

        def write(task: Task, touched: set[int]) -> int:
            start = len(code)
            for call in task:
                if id(call) in self._failures:
                    failures[len(code)] = self._failures[id(call)]
                layout, values = layout_of(type(call.record)), flatten(call.record)
                touched.update([values[at] >> BUFFER_SHIFT for at in layout.addresses])
                code.extend(struct.pack("=qq", call.function, 8 * CALL_HEADER + layout.words.size))
                code.extend(layout.words.pack(*values))
            return start

        for position, command in enumerate(self._commands):
            touched, starts = {command.condition >> BUFFER_SHIFT}, []
            for task in command.tasks:
                if isinstance(task, Series):
                    written = [write(each, touched) for each in (*task.first, *task.second)]
                    starts += _continued(code, written, task.groups)
                else:
                    starts.append(write(task, touched))
            task_starts.append(starts)
            if command.otherwise and (head := command.otherwise.position) <= position:
                # What a loop finds in place must survive until its last round.
                touched.update(number for number, (first, last) in lifetimes.items() if first < head <= last)
            for number in sorted(touched):
                lifetimes[number] = lifetimes.get(number, (position,))[0], position
        return np.frombuffer(code, np.uint8), task_starts, failures, lifetimes


def _continued(code: bytearray, starts: list[int], groups: int) -> list[int]:
    """Adds the other groups of a series to the two with which the code ends. Gives all the tasks' starts."""
    first, second = np.frombuffer(code[starts[0] :], np.int64).reshape(2, -1)
    code += (first + np.arange(2, groups)[:, None] * (second - first)).tobytes()
    return [start + group * first.nbytes for group in range(groups) for start in starts[: len(starts) // 2]]


def _merged(
    commands: Sequence[_Command], task_starts: Sequence[list[int]]
) -> tuple[list[list[int]], list[int]]:
    """The rows of the command buffer, and the tasks' starts. Small commands in a row become one task."""
    entered = {command.otherwise.position for command in commands if command.otherwise}
    groups: list[list[int]] = []
    tasks: list[int] = []
    last_members, rows, room = [], {}, -1.0
    for position, (command, starts) in enumerate(zip(commands, task_starts, strict=True)):
        if len(starts) > 1 or position in entered or command.cycles > room:
            groups.append([len(tasks), len(tasks) + len(starts)])
            last_members.append(command)
            tasks += starts
            room = TASK_CYCLES
        rows[position], last_members[-1] = len(groups) - 1, command
        room = -1 if len(starts) > 1 or command.otherwise else room - command.cycles
    for group, last in zip(groups, last_members, strict=True):
        group += [last.condition, rows[last.otherwise.position] if last.otherwise else 0]
    return groups, tasks
