"""What a GPU thread can do, for staged code.

Kernels are staged throughout because numba's own arithmetic widens to 64 bits, which a GPU does slowly.
Python's `for` and `if` act at compile time; `loop`, `when` and `either` act at run time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from llvmlite import ir

from nnsched.kernels.simd.staging import builder
from nnsched.kernels.simd.value import F32, I1, I16, I32, I64, Value, call, constant, shaped

WARP = 32
_GLOBAL, _SHARED = 1, 3
"""NVVM's address spaces."""


def thread() -> Value:
    return call("llvm.nvvm.read.ptx.sreg.tid.x", I32)


def block() -> Value:
    return call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32)


def barrier() -> None:
    """Every thread of the block must come here."""
    call("llvm.nvvm.barrier0", ir.VoidType())


def integer(number: int | Value) -> Value:
    return number if isinstance(number, Value) else constant(number, I32)


def real(number: float) -> Value:
    return constant(number, F32)


class Variable:
    """A register that a loop or a branch may change."""

    def __init__(self, initial: Value) -> None:
        with builder().goto_entry_block():
            self._place = builder().alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._place))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._place)


def when(condition: Value) -> AbstractContextManager[object]:
    return builder().if_then(condition.ir)  # type: ignore[no-any-return]


def either(
    condition: Value, first: Callable[[], list[Value]], second: Callable[[], list[Value]]
) -> list[Value]:
    """Runs only one of the two."""
    with builder().if_else(condition.ir) as (then, otherwise):
        with then:
            results = [Variable(each) for each in first()]
        with otherwise:
            for result, each in zip(results, second(), strict=True):
                result.value = each
    return [result.value for result in results]


def loop(start: int | Value, stop: int | Value, step: int | Value = 1) -> Iterator[Value]:
    counter = Variable(integer(start))
    head, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(head)
    builder().position_at_end(head)
    builder().cbranch((counter.value < stop).ir, body, end)
    builder().position_at_end(body)
    yield counter.value
    counter.value += step
    builder().branch(head)
    builder().position_at_end(end)


class Divisor(NamedTuple):
    """A GPU has no instruction for division, so the host works out a multiplication that does it."""

    value: int
    multiplier: int
    shift: int


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (((1 << shift) - value) << 32) // value + 1, shift)


def divide(number: Value, by: Any) -> tuple[Value, Value]:
    """The quotient and remainder of a number that is not negative, by a `Divisor` or a power of two."""
    if isinstance(by, int):
        return number >> by.bit_length() - 1, number & by - 1
    high = call("__nv_umulhi", I32, number, by.multiplier)
    quotient = Value(builder().lshr((high + number).ir, by.shift.ir))
    return quotient, number - quotient * by.value


class Pointer(NamedTuple):
    """Several elements at once must start at a multiple of their total size, which is 16 bytes at most."""

    base: ir.Value
    element: ir.Type

    def _at(self, index: Value, count: int) -> tuple[ir.Value, int]:
        space, size = self.base.type.addrspace, 4 if self.element == F32 else self.element.width // 8
        first = builder().gep(builder().bitcast(self.base, self.element.as_pointer(space)), [index.ir])
        whole = shaped(self.element, count if count > 1 else None)
        return builder().bitcast(first, whole.as_pointer(space)), size * count

    def load(self, index: Value, count: int = 1) -> list[Value]:
        if count > 2 and self.element == I64:
            return self.load(index, 2) + self.load(index + 2, count - 2)
        address, alignment = self._at(index, count)
        loaded = builder().load(address, align=alignment)
        if count == 1:
            return [Value(loaded)]
        return [Value(builder().extract_element(loaded, I32(at))) for at in range(count)]

    def store(self, index: Value, values: Sequence[Value]) -> None:
        if len(values) > 2 and self.element == I64:
            self.store(index + 2, values[2:])
            values = values[:2]
        address, alignment = self._at(index, len(values))
        whole = values[0].ir
        if len(values) > 1:
            whole = shaped(self.element, len(values))(ir.Undefined)
            for at, value in enumerate(values):
                whole = builder().insert_element(whole, value.ir, I32(at))
        builder().store(whole, address, align=alignment)


def memory(address: Value, element: ir.Type) -> Pointer:
    return Pointer(builder().inttoptr(address.ir, element.as_pointer(_GLOBAL)), element)


def shared(count: int, element: ir.Type) -> Pointer:
    """Words that the threads of one block have in common."""
    module, array = builder().module, ir.ArrayType(I32, count)
    variable = ir.GlobalVariable(module, array, module.get_unique_name("tile"), _SHARED)
    variable.linkage, variable.align, variable.initializer = "internal", 16, array(ir.Undefined)
    return Pointer(variable, element)


def _assembly(
    text: str, constraints: str, result: ir.Type, *operands: Value, joint: bool = False
) -> ir.Value:
    """One PTX instruction. A joint one is run by a whole warp, so it must stay out of branches."""
    signature = ir.FunctionType(result, [each.ir.type for each in operands])
    instruction = ir.InlineAsm(signature, text, constraints, side_effect=joint)
    return builder().call(instruction, [each.ir for each in operands], attrs=("convergent",) if joint else ())


def from_half(bits: Value) -> Value:
    return Value(_assembly("cvt.f32.f16 $0, $1;", "=f,h", F32, bits))


def to_half(value: Value) -> Value:
    return Value(_assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", I16, value))


def to_halves(low: Value, high: Value) -> Value:
    return Value(_assembly("cvt.rn.f16x2.f32 $0, $1, $2;", "=r,f,f", I32, high, low))


def across_lanes(value: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combines a float over each group of so many neighbouring lanes. The whole warp must come here."""
    while lanes := lanes // 2:
        butterfly = map(integer, (lanes, WARP - 1))
        arguments = integer(-1), integer(3), value.bits_as(I32), *butterfly
        pair = call("llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, I1]), *arguments)
        value = combine(value, Value(builder().extract_value(pair.ir, 0)).bits_as(F32))
    return value


def matrix_product(a: Sequence[Value], b: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """The matrix unit: sums[16, 8] + a[16, 8 words] @ b[8, 8 words].T, spread over a warp.

    Lane 4g + t holds words t and t + 4 of rows g and g + 8 of `a` (rows vary first), the same words of row
    g of `b`, and columns 2t and 2t + 1 of rows g and g + 8 of the sums (columns vary first). With float
    sums a word is two float16s; with integer ones it is four bytes, unsigned in `a` and signed in `b`.
    """
    element = sums[0].element
    kind = "m16n8k16.row.col.f32.f16.f16.f32" if element == F32 else "m16n8k32.row.col.s32.u8.s8.s32"
    text = f"mma.sync.aligned.{kind} {{$0,$1,$2,$3}}, {{$4,$5,$6,$7}}, {{$8,$9}}, {{$10,$11,$12,$13}};"
    letter = "f" if element == F32 else "r"
    constraints = ",".join([f"={letter}"] * 4 + ["r"] * 6 + [letter] * 4)
    result = _assembly(text, constraints, ir.LiteralStructType([element] * 4), *a, *b, *sums, joint=True)
    return [Value(builder().extract_value(result, at)) for at in range(4)]
