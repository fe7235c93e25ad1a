"""Turns a listing into a template: encodes its calls, and plans the memory that they use."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from nnsched.graph.sizes import hint_of, identity_of, is_fixed, is_local, larger, less, number_of
from nnsched.graph.types import TensorType
from nnsched.kernels.cpu.assembler import TASK_CYCLES, Command, Listing
from nnsched.kernels.cpu.commands import LOOP_TIMEOUT, REGISTERS, Code, Failure, Links
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.native import interpreter
from nnsched.kernels.cpu.native.scheduler import CALL_HEADER
from nnsched.kernels.cpu.scripts import FUNCTION_WORD, Operand, Registers, Script, constant_term
from nnsched.kernels.cpu.tasks import Each, Series, Task, When
from nnsched.kernels.cpu.template import Template
from nnsched.kernels.lowering.constants import settle
from nnsched.kernels.simd.kernel import Call, Function
from nnsched.kernels.simd.records import BUFFER_SHIFT, SCRATCH, Address, flatten, layout_of
from nnsched.memory import pages
from nnsched.memory.blocks import Block
from nnsched.memory.packing import pack_single_axis
from nnsched.memory.preference import MemoryPreference, round_up

_CACHE_LINE = MemoryPreference(pages.ALIGNMENT, pages.ALIGNMENT)
_MOST_TASKS = 2**30


def link(
    listing: Listing,
    context: Context,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    guards: Sequence[int],
    pause: Callable[[], None],
) -> Template:
    """The template serves the sizes for which no guard is zero."""
    return _Linker(listing, context, guards, pause).template(tuple(inputs), tuple(outputs))


class _Linker:
    def __init__(
        self, listing: Listing, context: Context, guards: Sequence[int], pause: Callable[[], None]
    ) -> None:
        self._listing, self._context, self._pause = listing, context, pause
        # The last is for labels at the end, and for command buffers with nothing to do.
        self._commands = [*listing.commands, Command([[]], 0)]
        self._registers = registers = Registers(listing.buffer_count + 1)
        self._scripts_at = listing.buffer_count
        self._prologue = Script(listing.algebra, registers, None, {})
        for guard in guards:
            self._prologue.require(guard)
        self._scratch, self._tables = registers.add(), registers.add()
        self._known = {number_of(listing.task): interpreter.TASK, number_of(listing.tables): self._scratch}
        self._within_registers: dict[int, Operand] = {}
        for number, symbol in listing.variables.items():
            self._within_registers[number] = self._known[number_of(symbol)] = registers.add()
        self._calls, self._scripts, self._local_bytes = bytearray(), bytearray(), 0
        self._call_failures: dict[int, Failure] = {}
        self._script_failures: dict[int, Failure] = {}
        self._functions: dict[Function, None] = {}
        self._script_words: list[int] = []
        self._lifetimes: dict[int, tuple[int, int]] = {}

    def template(self, inputs: tuple[TensorType, ...], outputs: tuple[TensorType, ...]) -> Template:
        listing, registers, prologue = self._listing, self._registers, self._prologue
        rows, tasks = self._rows(self._encode())
        self._store_arrays()
        placed, arena_bytes = self._lay_out_arena()
        sizing = self._size_scratch()
        forms = [
            (tuple(prologue.operand(n) // 8 for n in type_.extents), type_.dtype)
            for type_ in (*inputs, *outputs)
        ]
        numbers = {form: at for at, form in enumerate(dict.fromkeys(forms))}
        cycles = sum(command.cycles for command in self._commands)
        totals = [
            self._scratch,
            self._tables,
            *map(prologue.operand, (arena_bytes, listing.journal_bytes, cycles)),
        ]
        calls, scripts = (np.frombuffer(each, np.uint8) for each in (self._calls, self._scripts))
        settle(list(listing.constants), self._pause)
        values = np.array(registers.values, np.int64)
        values[list(self._within_registers)] = list(self._within_registers.values())
        values[self._scripts_at] = pages.address_of(scripts)
        for constant, number in listing.constants.items():
            values[number] = pages.address_of(constant.data)
        failures = {pages.address_of(calls) + at: each for at, each in self._call_failures.items()}
        failures |= {pages.address_of(scripts) + at: each for at, each in self._script_failures.items()}
        code = Code(
            rows=np.array(rows, np.int64),
            tasks=np.array([*tasks, calls.nbytes], np.int64) + pages.address_of(calls),
            in_arena=np.array(placed, np.intp),
            in_registers=np.array([REGISTERS >> BUFFER_SHIFT, *self._within_registers], np.intp),
            threads=self._context.threads,
            has_loops=LOOP_TIMEOUT >> BUFFER_SHIFT in self._lifetimes,
            failures=failures,
            in_place=listing.in_place,
            arrays=(calls, scripts),
            constants=listing.constants,
            links=Links(tuple(self._functions), np.array(self._script_words, np.intp), self._scripts_at),
        )
        prologue.words += sizing.words
        return Template(
            code=code,
            input_count=len(inputs),
            registers=values,
            symbols={number: operand // 8 for number, operand in registers.symbols.items()},
            room=None if is_fixed(listing.room) else number_of(listing.room),
            prologue=np.frombuffer(prologue.code(), np.uint8) if prologue.words else None,
            local_bytes=round_up(
                max(self._local_bytes, sizing.local_bytes * bool(sizing.words)), pages.ALIGNMENT
            ),
            forms=list(numbers),
            form_numbers=[numbers[form] for form in forms],
            totals=[operand // 8 for operand in totals],
            frames=self._context.frames,
        )

    def _script(self) -> Script:
        return Script(self._listing.algebra, self._registers, self._prologue, self._known)

    def _encode(self) -> list[list[int]]:
        """Gives where each command's tasks start in the calls, and notes when each buffer is in use."""
        task_starts, lifetimes = [], self._lifetimes
        for position, command in enumerate(self._commands):
            self._pause()
            touched, starts = {_buffer_of(command.condition)}, []
            for task in command.tasks:
                if isinstance(task, Series):
                    written = [self._write(each, touched) for each in (*task.first, *task.second)]
                    starts += _continued(self._calls, written, task.groups)
                else:
                    starts.append(self._write(task, touched))
            task_starts.append(starts)
            if command.otherwise and (head := command.otherwise.position) <= position:
                # What a loop finds in place must survive until its last round.
                touched.update(number for number, (first, last) in lifetimes.items() if first < head <= last)
            for number in sorted(touched):
                lifetimes[number] = lifetimes.get(number, (position,))[0], position
        return task_starts

    def _write(self, task: Task, touched: set[int]) -> int:
        start, calls = len(self._calls), [(call, flatten(call.record)) for call in _calls_of(task)]
        for call, values in calls:
            call.function.address(self._pause)
            self._functions[call.function] = None
            touched.update([_buffer_of(values[at]) for at in layout_of(type(call.record)).addresses])
        if any(type(step) is not Call for step in task) or not all(is_fixed(*each) for _, each in calls):
            call = self._scripted(task)
            calls, self._functions[call.function] = [(call, list(call.record))], None
        for call, values in calls:
            if id(call) in self._listing.failures:
                self._call_failures[len(self._calls)] = self._listing.failures[id(call)]
            words = layout_of(type(call.record)).words
            self._calls += struct.pack(
                "=qq", call.function.address(), 8 * CALL_HEADER + words.size
            ) + words.pack(*values)
        return start

    def _scripted(self, task: Task) -> Call:
        script, start, failures = self._script(), len(self._scripts), self._listing.failures
        script.write(task)
        self._scripts += script.code()
        self._script_words += [(start + at) // 8 + FUNCTION_WORD for at in script.calls]
        self._script_failures |= {
            start + at: failures[id(call)] for at, call in script.calls.items() if id(call) in failures
        }
        local_bytes = round_up(script.local_bytes, pages.ALIGNMENT)
        self._local_bytes = max(self._local_bytes, local_bytes)
        code = (self._scripts_at << BUFFER_SHIFT) + start
        return interpreter.interpret(interpreter.Script(code, REGISTERS, SCRATCH, local_bytes))

    def _rows(self, task_starts: Sequence[list[int]]) -> tuple[list[list[int]], list[int]]:
        """The scheduler's rows, and the tasks' starts. Small commands in a row become one task."""
        entered = {command.otherwise.position for command in self._commands if command.otherwise}
        groups: list[list[int]] = []
        tasks: list[int] = []
        last_members, rows, room = [], {}, -1
        for position, (command, starts) in enumerate(zip(self._commands, task_starts, strict=True)):
            is_single = len(starts) == 1 and command.count is None and is_fixed(command.cycles)
            if not is_single or position in entered or command.cycles > room:
                groups.append([len(tasks), len(tasks) + len(starts)])
                last_members.append(command)
                tasks += starts
                room = TASK_CYCLES
            rows[position], last_members[-1] = len(groups) - 1, command
            room = room - command.cycles if is_single and not command.otherwise else -1
        for group, last in zip(groups, last_members, strict=True):
            group += [last.condition, rows[last.otherwise.position] if last.otherwise else 0, 0]
            if last.count is not None:
                self._prologue.require(less(last.count, _MOST_TASKS))
                group[-1] = self._prologue.operand(last.count) // 8
        return groups, tasks

    def _store_arrays(self) -> None:
        for number, (items, size) in self._listing.arrays.items():
            start, *_ = [self._registers.add() for _ in range(0, len(items) * size, 8)]
            self._within_registers[number] = start
            for at, item in enumerate(items):
                self._prologue.store(start + at * size, item, size)

    def _lay_out_arena(self) -> tuple[list[int], int]:
        """Gives the buffers in the arena, and its size. Each of their registers gets its offset.

        Buffers of open sizes share a bin only if they are never in use together, which holds for any sizes.
        """
        sizes, prologue, end = self._listing.sizes, self._prologue, 0
        used = [number for number in self._lifetimes if number in sizes]
        for are_fixed, pack in ((True, self._context.packing), (False, pack_single_axis)):
            numbers = [number for number in used if is_fixed(sizes[number]) == are_fixed]
            for bin_ in pack([Block(hint_of(sizes[n]), *self._lifetimes[n], _CACHE_LINE) for n in numbers]):
                if are_fixed:
                    for block, offset in bin_.offsets.items():
                        self._registers.values[numbers[block]] = end + offset
                    end += round_up(bin_.size, pages.ALIGNMENT)
                    continue
                largest = 0
                for block in bin_.offsets:
                    prologue.assign(8 * numbers[block], end)
                    largest = larger(largest, sizes[numbers[block]])
                prologue.require(less(largest, SCRATCH))
                end += round_up(largest, pages.ALIGNMENT)
        return used, end

    def _size_scratch(self) -> Script:
        """A script that goes through the tasks, to find the most scratch and tables that any needs."""
        script, values, seen = self._script(), self._registers.values, set()
        for need in self._listing.needs:
            most, size = (
                self._tables if need.is_table else self._scratch,
                round_up(need.size, pages.ALIGNMENT),
            )
            loops = need.loops if is_local(size) else ()
            if is_fixed(size):
                values[most // 8] = max(values[most // 8], size)
            elif (key := (most, *map(identity_of, (size, *(count for _, count in loops))))) not in seen:
                seen.add(key)
                with ExitStack() as stack:
                    for index, count in loops:
                        stack.enter_context(script.loop(index, count))
                    script.raise_to(most, size)
        return script


def _buffer_of(address: Address) -> int:
    """The constant part of an offset may be negative."""
    return (address if type(address) is int else constant_term(address) + SCRATCH // 2) >> BUFFER_SHIFT


def _calls_of(task: Task) -> Iterator[Call]:
    for step in task:
        if isinstance(step, Call):
            yield step
        elif isinstance(step, When | Each):
            yield from _calls_of(step.steps)


def _continued(code: bytearray, starts: list[int], groups: int) -> list[int]:
    """Adds the other groups of a series to the two with which the code ends. Gives all the tasks' starts."""
    first, second = np.frombuffer(code[starts[0] :], np.int64).reshape(2, -1)
    code += (first + np.arange(2, groups)[:, None] * (second - first)).tobytes()
    return [start + group * first.nbytes for group in range(groups) for start in starts[: len(starts) // 2]]
