"""Compiles sizes, and the tasks that have them, into scripts for `native/interpreter.py`.

Whatever is the same throughout a run goes into the **prologue**, which runs once for each new shape and
leaves its results in registers. A task's own script works out only what depends on the task.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from nnsched.graph.sizes import Algebra, Monomial, Op, Size, Terms, is_local, number_of
from nnsched.kernels.cpu.native import interpreter
from nnsched.kernels.cpu.native.interpreter import (
    CALL,
    END,
    INSTRUCTION_WORDS,
    JUMP_UNLESS,
    LESS,
    LOCAL,
    MAX,
    MULTIPLY_ADD,
    REQUIRE,
    STORE,
    TARGET,
)
from nnsched.kernels.cpu.tasks import Assign, Each, Task, When
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import flatten, layout_of

Operand = int

FUNCTION_WORD = 2
"""Of the instruction that calls it."""
_OPCODES = {op: getattr(interpreter, op.name) for op in Op if op is not Op.SYMBOL}


class Registers:
    """The words of a run: the addresses of its buffers, and after them what scripts read and write."""

    def __init__(self, taken: int) -> None:
        self.values = [0] * taken
        self.symbols: dict[int, Operand] = {}
        """By their numbers, the symbols whose values a run must bring."""
        self._constants: dict[int, Operand] = {}

    def add(self, value: int = 0) -> Operand:
        self.values.append(value)
        return 8 * (len(self.values) - 1)

    def constant(self, value: int) -> Operand:
        if value not in self._constants:
            self._constants[value] = self.add(value)
        return self._constants[value]


def constant_term(value: int) -> int:
    return value.terms.get((), 0) if type(value) is Size else value


class Script:
    """Instructions that are being written. A script with no `prologue` is itself the prologue."""

    def __init__(
        self, algebra: Algebra, registers: Registers, prologue: "Script | None", known: Mapping[int, Operand]
    ) -> None:
        """`known` tells where some symbols lie, by their numbers."""
        self.words: list[int] = []
        self.calls: dict[int, Call] = {}
        """By their offsets in bytes."""
        self.local_bytes = self._free = 8
        self._algebra, self._registers, self._prologue = algebra, registers, prologue or self
        self._known: dict[object, Operand] = {(number,): operand for number, operand in known.items()}

    def emit(self, opcode: int, target: int = 0, first: int = 0, second: int = 0, third: int = 0) -> int:
        self.words += opcode, target, first, second, third
        return target

    def define(self, symbol: int, operand: Operand) -> None:
        self._known[(number_of(symbol),)] = operand

    def require(self, condition: int) -> None:
        self.emit(REQUIRE, 0, self.operand(condition))

    def assign(self, target: Operand, value: int) -> None:
        self.emit(MULTIPLY_ADD, target, self.operand(value), self.operand(1), self.operand(0))

    def store(self, offset: int, value: int, size: int) -> None:
        self.emit(STORE, offset, self.operand(value), size)

    def raise_to(self, target: Operand, value: int) -> None:
        self.emit(MAX, target, target, self.operand(value))

    def operand(self, value: int) -> Operand:
        """Where the value lies, once the instructions so far have run."""
        if type(value) is not Size:
            return self._registers.constant(int(value))
        if not value.is_local and self._prologue is not self:
            return self._prologue.operand(value)
        if value.key not in self._known:
            self._known[value.key] = self._polynomial(value)
        return self._known[value.key]

    def _polynomial(self, value: Size) -> Operand:
        """Each product of local atoms has one coefficient, which the prologue works out."""
        groups: dict[Monomial, Terms] = {}
        for monomial, factor in value.terms.items():
            own = tuple(atom for atom in monomial if self._algebra.atoms[atom].is_local == value.is_local)
            groups.setdefault(own, {})[tuple(atom for atom in monomial if atom not in own)] = factor
        total = self.operand(self._algebra.polynomial(groups.pop((), {})))
        for monomial, terms in groups.items():
            factors = self._product(monomial), self.operand(self._algebra.polynomial(terms))
            is_plain = factors[1] == self.operand(1) and total == self.operand(0)
            total = factors[0] if is_plain else self.emit(MULTIPLY_ADD, self._result(value), *factors, total)
        return total

    def _product(self, monomial: Monomial) -> Operand:
        if monomial in self._known:
            return self._known[monomial]
        atom = self._algebra.atoms[monomial[0]]
        result = self._local() if atom.is_local else self._registers.add()
        if len(monomial) > 1:
            self.emit(
                MULTIPLY_ADD,
                result,
                self._product(monomial[:1]),
                self._product(monomial[1:]),
                self.operand(0),
            )
        elif atom.op is not Op.SYMBOL:
            self.emit(_OPCODES[atom.op], result, *map(self.operand, atom.operands))
        else:
            assert not atom.is_local
            self._registers.symbols[monomial[0]] = result
        self._known[monomial] = result
        return result

    def _result(self, value: int) -> Operand:
        return self._local() if is_local(value) else self._registers.add()

    def _local(self, words: int = 1) -> Operand:
        start, self._free = self._free, self._free + 8 * words
        self.local_bytes = max(self.local_bytes, self._free)
        return start + LOCAL

    @contextmanager
    def _unless_zero(self, condition: Operand) -> Iterator[None]:
        """What is worked out inside is not known afterwards, since it may have been skipped."""
        start, known, free = len(self.words), dict(self._known), self._free
        self.emit(JUMP_UNLESS, 0, condition)
        yield
        self.words[start + TARGET] = 8 * (len(self.words) - start)
        self._known, self._free = known, free

    @contextmanager
    def loop(self, symbol: int, count: int) -> Iterator[None]:
        index, proceed, stop, one = self._local(), self._local(), self.operand(count), self.operand(1)
        self.assign(index, 0)
        head = len(self.words)
        with self._unless_zero(self.emit(LESS, proceed, index, stop)):
            self.define(symbol, index)
            yield
            self.emit(MULTIPLY_ADD, index, index, one, one)
            self.emit(JUMP_UNLESS, 8 * (head - len(self.words)), self.operand(0))

    def write(self, task: Task) -> None:
        for step in task:
            if isinstance(step, When):
                with self._unless_zero(self.operand(step.condition)):
                    self.write(step.steps)
            elif isinstance(step, Each):
                with self.loop(step.index, step.count):
                    self.write(step.steps)
            elif isinstance(step, Assign):
                self.assign(self.operand(step.symbol), step.value)
            else:
                self._call(step)

    def _call(self, call: Call) -> None:
        values = flatten(call.record)
        patches = [
            (at, self.operand(value - constant_term(value)))
            for at, value in enumerate(values)
            if type(value) is Size
        ]
        record = layout_of(type(call.record)).words.pack(*map(constant_term, values))
        self.calls[8 * len(self.words)] = call
        self.emit(CALL, self._local(len(values)), call.function.address(), len(values), len(patches))
        self._free -= len(record)
        self.words += [*memoryview(record).cast("q"), *(word for patch in patches for word in patch)]

    def code(self) -> bytes:
        words: Sequence[int] = [*self.words, END, *[0] * (INSTRUCTION_WORDS - 1)]
        return struct.pack(f"={len(words)}q", *words)
