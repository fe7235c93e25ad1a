"""Reading and writing tensors, four elements at a time.

A storage is "float32", "float16", "q8" or "q16", all of which read as float32, or an integer dtype's name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from nnsched.kernels.cuda.native.formulas import library
from nnsched.kernels.cuda.native.language import Pointer, either, from_half, memory, to_half, when
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import builder
from nnsched.kernels.simd.value import F32, I32, Value, clamp, constant, select

QUAD = 4
_NEARLY_HALF = 0.49999997
"""Adding a whole half would carry this very number up to 1."""
_BITS = {"float16": 16, "q8": 8, "q16": 16, "bool": 8}


class Tensor(NamedTuple):
    address: Address
    aligned: int = 0
    """Whether the elements of every quad are neighbours, and start at a multiple of four."""
    scale: float = 1.0
    inverse: float = 1.0
    flip: int = 0
    """The sign bit of a signed quantised type. Flipping it lets one kernel serve signed and unsigned."""
    zero: int = 0
    """After the flip."""
    low: float = 0.0
    high: float = 0.0
    """What a result is clamped to: if quantised, in steps from the zero point."""
    ties_to_even: int = 0


def element_of(storage: str) -> ir.Type:
    if storage == "float32":
        return F32
    return ir.IntType(_BITS.get(storage) or int(storage.rpartition("int")[2]))


def elements(tensor: Any, storage: str) -> Pointer:
    return memory(tensor.address, element_of(storage))


def decoded(tensor: Any, storage: str, stored: Value) -> Value:
    if storage.startswith("q"):
        steps = (stored.to(I32, unsigned=True) ^ tensor.flip) - tensor.zero
        value: Value = steps.to(F32) * tensor.scale
        return value
    if storage == "float16":
        return from_half(stored)
    narrow = not stored.is_float and stored.element.width < 32
    return stored.to(I32, unsigned=not storage.startswith("int")) if narrow else stored


def rounded(tensor: Any, steps: Value) -> Value:
    """To an integer, with halves going as the tensor wants them. NaN gives zero."""
    steps = select(steps.equals(steps), steps, 0)
    away = select(steps < 0, steps - _NEARLY_HALF, steps + _NEARLY_HALF)
    return select(tensor.ties_to_even > 0, library("rint", steps), away).to(I32)


def encoded(tensor: Any, storage: str, value: Value) -> Value:
    if storage.startswith("q"):
        steps = rounded(tensor, clamp(value * tensor.inverse, tensor.low, tensor.high))
        stored: Value = (steps + tensor.zero) ^ tensor.flip
        return stored.to(element_of(storage))
    if storage.startswith("float"):
        value = clamp(value.to(F32), tensor.low, tensor.high)
        return to_half(value) if storage == "float16" else value
    if value.is_float and element_of(storage).width < 32:  # Converting at once would take the type as signed.
        value = value.to(I32)
    return value.to(element_of(storage))


def read_one(tensor: Any, storage: str, index: Value) -> Value:
    return decoded(tensor, storage, elements(tensor, storage).load(index)[0])


def read(tensor: Any, storage: str, index: Value, count: Value, step: int | Value = 1) -> list[Value]:
    """A quad, with zeros from element `count` on. The count may be out of range, either way."""
    source = elements(tensor, storage)

    def singly() -> list[Value]:
        return [source.load(select(count > at, index + step * at, 0))[0] for at in range(QUAD)]

    stored = either((tensor.aligned > 0) & (count >= QUAD), lambda: source.load(index, QUAD), singly)
    values = [decoded(tensor, storage, each) for each in stored]
    return [select(count > at, value, constant(0, value.element)) for at, value in enumerate(values)]


def write(
    tensor: Any, storage: str, index: Value, count: Value, values: Sequence[Value], step: int | Value = 1
) -> None:
    """The first `count` elements of a quad."""
    target, stored = elements(tensor, storage), [encoded(tensor, storage, value) for value in values]
    with builder().if_else(((tensor.aligned > 0) & (count >= QUAD)).ir) as (at_once, singly):
        with at_once:
            target.store(index, stored)
        with singly:
            for at, value in enumerate(stored):
                with when(count > at):
                    target.store(index + step * at, [value])
