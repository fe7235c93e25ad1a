"""The parts of a GPU that emulated kernels call: checked memory, exchanges within a warp, and a scheduler."""

import mmap

import numpy as np
from llvmlite import ir

from nnsched.kernels.cuda.native.language import WARP, integer, loop, memory, when
from nnsched.kernels.simd.staging import builder, emitting
from nnsched.kernels.simd.value import F16, F32, I8, I16, I32, I64, Value, constant, intrinsic, select

HEAP_BYTES, SHARED_BYTES, MAX_THREADS, _FRAME_BYTES = 1 << 31, 48 << 10, 256, 1 << 17
VOID = ir.VoidType()
DONE, IN_WARP, AT_BARRIER, NEW = range(4)
FAULTS = {1: "touched memory out of bounds, or misaligned", 2: "had threads that did not pause together"}


def _zeros(size, dtype=np.uint8):
    return np.frombuffer(mmap.mmap(-1, size * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


HEAP, ALLOCATED = _zeros(HEAP_BYTES), _zeros(HEAP_BYTES)
SHARED, SHARED_SIZE, FAULT = _zeros(SHARED_BYTES), _zeros(1, np.int32), _zeros(1, np.int32)
STATES, _OFFERS = _zeros(MAX_THREADS, np.int32), _zeros(8 * MAX_THREADS, np.int32)
_FRAMES, _BIN = _zeros(MAX_THREADS * _FRAME_BYTES), _zeros(16)
_FUNCTIONS = []


def _native(result, *types):
    return lambda function: _FUNCTIONS.append((function, ir.FunctionType(result, types))) or function


def module():
    whole = ir.Module()
    for function, signature in _FUNCTIONS:
        native = ir.Function(whole, signature, function.__name__)
        with emitting(ir.IRBuilder(native.append_basic_block())):
            builder().branch(body := builder().append_basic_block())
            builder().position_at_end(body)
            result = function(*map(Value, native.args))
            builder().ret_void() if result is None else builder().ret(result.ir)
    return whole


def _at(array):
    return memory(constant(array.ctypes.data), ir.IntType(8 * array.itemsize))


def _get(array, index):
    return _at(array).load(integer(index))[0]


def _set(array, index, value):
    _at(array).store(integer(index), [integer(value).to(_at(array).element)])


def _admitted(address, size, is_inside):
    is_sound = is_inside & (address & size - 1).equals(0)
    with when(~is_sound):
        _set(FAULT, 0, 1)
    return select(is_sound, address, _BIN.ctypes.data)


@_native(I64, I64, I64)
def in_heap(address, size):
    offset = address - HEAP.ctypes.data
    offset = select((offset >= 0) & (offset + size <= HEAP_BYTES), offset, 0)
    return _admitted(address, size, (_get(ALLOCATED, offset) & _get(ALLOCATED, offset + size - 1)) > 0)


@_native(I64, I64, I64)
def in_shared(address, size):
    offset = address - SHARED.ctypes.data
    return _admitted(address, size, (offset >= 0) & (offset + size <= _get(SHARED_SIZE, 0)))


@_native(F32, I16)
def from_half(bits):
    return bits.bits_as(F16).to(F32)


@_native(I16, F32)
def to_half(value):
    return value.to(F16).bits_as(I16)


@_native(I32, F32, F32)
def to_halves(high, low):
    return to_half(high).to(I32) << 16 | to_half(low).to(I32, unsigned=True)


@_native(F32, F32)
def reciprocal_root(value):
    return 1 / intrinsic("sqrt", value)


@_native(I32, I32, I32)
def high_product(a, b):
    return (a.to(I64, unsigned=True) * b.to(I64, unsigned=True) >> 32).to(I32)


@_native(VOID, I32, I32)
def note(thread, state):
    _set(STATES, thread, state)


@_native(VOID, I32, I32, I32)
def offer(thread, register, word):
    _set(_OFFERS, thread * 8 + register, word)


@_native(I32, I32, I32)
def offered(thread, register):
    return _get(_OFFERS, thread * 8 + register)


def _word_pairs(thread, position):
    """The words of a row of A and a column of B that meet in one of a lane's sums, by PTX's `mma` layouts.

    Lane 4g + t has registers 0 to 3 of A from rows g, g + 8, g, g + 8, and 4 and 5 of B from column g.
    """
    first, group, member = thread & -WARP, (thread & WARP - 1) >> 2, thread & 3
    column, lower = member * 2 + (position & 1), position >> 1
    for half, lane in np.ndindex(2, 4):
        yield (
            offered(first + group * 4 + lane, lower + 2 * half),
            offered(first + column * 4 + lane, 4 + half),
        )


@_native(F32, I32, I32, F32)
def multiply_halves(thread, position, total):
    for a, b in _word_pairs(thread, position):
        for shift in (0, 16):
            total += from_half((a >> shift).to(I16)) * from_half((b >> shift).to(I16))
    return total


@_native(I32, I32, I32, I32)
def multiply_bytes(thread, position, total):
    for a, b in _word_pairs(thread, position):
        for shift in (0, 8, 16, 24):
            total += (a >> shift & 255) * (b >> shift).to(I8).to(I32)
    return total


def _call(address, *arguments, **options):
    signature = ir.FunctionType(VOID, [each.ir.type for each in arguments])
    function = builder().inttoptr(address.ir, signature.as_pointer())
    builder().call(function, [each.ir for each in arguments], **options)


@_native(VOID, I64, I64, I32, I32)
def advance(start, arguments, block, thread):
    """Runs a thread to its next pause. A coroutine's frame begins with the function that resumes it."""
    frame, state = thread.to(I64) * _FRAME_BYTES + _FRAMES.ctypes.data, _get(STATES, thread)
    with when(state.equals(NEW)):
        _call(start, arguments, thread, block, frame)
    with when(state.equals(IN_WARP) | state.equals(AT_BARRIER)):
        _call(memory(frame, I64).load(integer(0))[0], frame, cconv="fastcc")


def _require_alike(first, count):
    for thread in loop(first, first + count):
        with when(~_get(STATES, thread).equals(_get(STATES, first))):
            _set(FAULT, 0, 2)


def _repeat(body):
    """As long as the body gives true."""
    again, end = builder().append_basic_block(), builder().append_basic_block()
    builder().branch(again)
    builder().position_at_end(again)
    builder().cbranch(body().ir, again, end)
    builder().position_at_end(end)


@_native(VOID, I64, I64, I32, I32)
def run_grid(start, arguments, blocks, threads):
    """Each warp runs right up to the next barrier before another moves, so a missing barrier shows."""

    def step_warp(first):
        for thread in loop(first, first + WARP):
            advance(start, arguments, block, thread)
        _require_alike(first, WARP)
        return _get(STATES, first).equals(IN_WARP)

    def step_block():
        for first in loop(0, threads, WARP):
            _repeat(lambda first=first: step_warp(select((block & 1) > 0, threads - WARP - first, first)))
        _require_alike(integer(0), threads)
        return _get(STATES, 0).equals(AT_BARRIER)

    for block in loop(0, blocks):  # noqa: B007
        for at in loop(0, _get(SHARED_SIZE, 0)):
            _set(SHARED, at, -1)
        for thread in loop(0, threads):
            _set(STATES, thread, NEW)
        _repeat(step_block)
