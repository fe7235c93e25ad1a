"""Runs scripts: integer arithmetic on a run's sizes, and the kernel calls that take the results.

An instruction is five words: an opcode, a target and three operands. An operand is the offset in bytes
of a register, which belongs to the run, or with LOCAL added, of a word in the thread's scratch.
"""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.system import call_kernel
from nnsched.kernels.simd.access import int64_at, set_int64, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import F32, F64, I8, I32, I64, Value

OPCODE, TARGET, FIRST, SECOND, THIRD, INSTRUCTION_WORDS = range(6)
LOCAL = 1
TASK = LOCAL
"""The scheduler leaves the number of the task in the first word of the scratch."""

MULTIPLY_ADD, FLOOR_DIVIDE, MIN, MAX, LESS, EQUAL, SCALE = range(7)
"""These put a function of their operands at their target."""
REQUIRE, JUMP_UNLESS, STORE, CALL, END = range(7, 12)
"""REQUIRE fails if its first operand is zero. JUMP_UNLESS then goes on by as many bytes as its target says.

STORE puts its first operand at its target, an offset in the registers. Its second is the number of bytes.
CALL has a function, a number of words and a number of patches. The words of a record follow it, and then
the patches: a word's number, and an operand to add to that word. The record is put together at its target.
"""
OVERFLOW = 1
"""A script gives 0, this, or the address of the REQUIRE or CALL that failed."""
_LIMIT = 2.0**62


class Script(NamedTuple):
    code: Address
    registers: Address
    scratch: Address
    local_bytes: int
    """The kernels that it calls have the scratch beyond these."""


_set_byte = staged(lambda address, value: store(address, value.to(I8)))


@staged
def _is_too_large(a: Value, b: Value, c: Value) -> Value:
    estimate = a.to(F64) * b.to(F64) + c.to(F64)
    return (estimate > _LIMIT) | (estimate < -_LIMIT)


@staged
def _scaled(value: Value, bits: Value) -> Value:
    return (value.to(F32) * bits.to(I32).bits_as(F32)).to(I64)


@subroutine
def _place(p: Script, operand: int) -> int:
    return p.scratch + operand - LOCAL if operand & LOCAL else p.registers + operand


@subroutine
def _function(opcode: int, a: int, b: int) -> int:
    if opcode == MIN:
        return min(a, b)
    if opcode == MAX:
        return max(a, b)
    if opcode == FLOOR_DIVIDE:
        return a // b if b else 0
    if opcode == SCALE:
        return int(_scaled(a, b))
    return int(a < b if opcode == LESS else a == b)


@Kernel
def interpret() -> Callable[[Script], int]:
    def run(p: Script) -> int:
        following = p.code
        while True:
            at, following = following, following + 8 * INSTRUCTION_WORDS
            opcode, target = int64_at(at, OPCODE), int64_at(at, TARGET)
            if opcode == END:
                return 0
            if opcode == CALL:
                record, words = _place(p, target), int64_at(at, SECOND)
                for word in range(words):
                    set_int64(record, word, int64_at(following, word))
                following += 8 * words
                for _ in range(int64_at(at, THIRD)):
                    word, added = int64_at(following, 0), int64_at(_place(p, int64_at(following, 1)), 0)
                    set_int64(record, word, int64_at(record, word) + added)
                    following += 16
                if call_kernel(int64_at(at, FIRST), record, p.registers, p.scratch + p.local_bytes):
                    return at
                continue
            a = int64_at(_place(p, int64_at(at, FIRST)), 0)
            if opcode == MULTIPLY_ADD:
                b, c = (
                    int64_at(_place(p, int64_at(at, SECOND)), 0),
                    int64_at(_place(p, int64_at(at, THIRD)), 0),
                )
                if _is_too_large(a, b, c):
                    return OVERFLOW
                set_int64(_place(p, target), 0, a * b + c)
            elif opcode == JUMP_UNLESS:
                following = following if a else at + target
            elif opcode == REQUIRE:
                if not a:
                    return at
            elif opcode == STORE:
                for byte in range(int64_at(at, SECOND)):
                    _set_byte(p.registers + target + byte, a >> 8 * byte)
            else:
                b = int64_at(_place(p, int64_at(at, SECOND)), 0)
                set_int64(_place(p, target), 0, _function(opcode, a, b))

    return run
