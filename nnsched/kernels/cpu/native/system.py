"""What native code asks of the operating system and the processor."""

import time

from llvmlite import ir

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load_scalar, stack_slot, store
from nnsched.kernels.simd.compiler import ENTRY
from nnsched.kernels.simd.staging import builder, staged
from nnsched.kernels.simd.value import I32, I64, Value, call, constant

_FLUSH_DENORMALS = 0x8040
_MASK_BYTES = 1024
"""A bit for each core. Linux has at most 8192."""


@staged
def now() -> Value:
    """As `time.monotonic_ns()`."""
    clock = stack_slot(ir.ArrayType(I64, 2))
    call("clock_gettime", I32, constant(time.CLOCK_MONOTONIC, I32), clock)
    return load_scalar(clock, "int64") * 10**9 + load_scalar(clock + 8, "int64")


sem_wait = staged(lambda semaphore: call("sem_wait", I32, semaphore))
sem_post = staged(lambda semaphore: call("sem_post", I32, semaphore))
yield_core = staged(lambda: call("sched_yield", I32))
current_core = staged(lambda: call("sched_getcpu", I32).to(I64))


@staged
def leave_core(core: Value) -> None:
    """Moves this thread to another of the cores that it may use, if there is one. It stays free to return."""
    allowed, others = (stack_slot(ir.ArrayType(I64, _MASK_BYTES // 8)) for _ in range(2))
    own_mask = constant(0, I32), constant(_MASK_BYTES)
    with builder().if_then(call("sched_getaffinity", I32, *own_mask, allowed).equals(0).ir):
        call("sched_getaffinity", I32, *own_mask, others)
        word = others + 8 * (core >> 6)
        store(word, load_scalar(word, "int64") & ~(constant(1) << (core & 63)))
        for mask in (others, allowed):
            call("sched_setaffinity", I32, *own_mask, mask)


@staged
def pause() -> None:
    if target.current().is_x86:
        call("llvm.x86.sse2.pause", ir.VoidType())


@staged
def call_kernel(function: Value, record: Value, bases: Value, scratch: Value) -> Value:
    pointer = builder().inttoptr(function.ir, ENTRY.as_pointer())
    return Value(builder().call(pointer, [record.ir, bases.ir, scratch.ir]))


def _control_register(instruction: str, slot: Value) -> None:
    call(f"llvm.x86.sse.{instruction}", ir.VoidType(), Value(builder().inttoptr(slot.ir, ir.PointerType())))


@staged
def flush_denormals() -> Value:
    """Has this thread treat them as zero, and gives the mode to restore. x86 takes 150 cycles over one."""
    if not target.current().is_x86:
        return constant(0, I32)
    slot = stack_slot(I32)
    _control_register("stmxcsr", slot)
    mode = load_scalar(slot, "int32")
    restore_mode(mode | _FLUSH_DENORMALS)
    return mode


@staged
def restore_mode(mode: Value) -> None:
    if target.current().is_x86:
        slot = stack_slot(I32)
        store(slot, mode)
        _control_register("ldmxcsr", slot)
