"""Kernels that find the largest or smallest elements, and say where they are."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from nnsched.kernels.cpu.native.numbers import widened
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, int64_at, load, load_scalar, set_int64, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import (
    I32,
    I64,
    Value,
    across,
    at_least,
    at_most,
    constant,
    first_lane,
    lanes_below,
    select,
    splat,
)

_LAST = 2**31 - 1


class Search(NamedTuple):
    """Along the middle axis of [outer, length, inner]."""

    target: Address
    source: Address
    outer: int
    length: int
    inner: int


class Top(NamedTuple):
    """The `k` largest of each row. `heap` has room for as many int64."""

    values: Address
    indices: Address
    source: Address
    heap: Address
    rows: int
    length: int
    k: int


def _merit(elements: Value, dtype: str, largest: bool) -> Value:
    """Integers that are higher for better elements. NaN is the best either way, and the zeros are equal."""
    value = widened(elements, dtype)
    if not value.is_float:
        return value if largest else ~value
    bits = (value + 0.0).bits_as(I32)
    ordered = bits ^ (bits >> 31 & _LAST)
    return select(value.equals(value), ordered if largest else ~ordered, _LAST)


@Kernel
def best_position(dtype: str, largest: bool, index_dtype: str, along_rows: bool) -> Callable[[Search], None]:
    """The first of equals wins. Lanes run along rows if `inner` is 1, and otherwise along that axis."""
    lanes, size, index_size = target.current().lanes, size_of(dtype), size_of(index_dtype)
    element = I64 if size == 8 else I32

    @staged
    def nothing() -> Any:
        return splat(constant(-(2 ** (element.width - 1)), element)), splat(constant(0, I32))

    @staged
    def improved(best: Any, address: Value, count: Value, position: Value) -> Any:
        merit = _merit(load(address, dtype, count), dtype, largest)
        better = (merit > best[0]) & lanes_below(count)
        return select(better, merit, best[0]), select(better, splat(position.to(I32)), best[1])

    @staged
    def store_winner(to: Value, best: Any) -> None:
        merits, positions = best[0], best[1] + Value(ir.VectorType(I32, lanes)(list(range(lanes))))
        finalists = select(merits.equals(across(merits, at_least)), positions, _LAST)
        store(to, first_lane(across(finalists, at_most)).to(ELEMENTS[index_dtype]))

    @staged
    def store_all(to: Value, best: Any, count: Value) -> None:
        store(to, best[1].to(ELEMENTS[index_dtype]), count)

    def rows(p: Search) -> None:
        for row in range(p.outer):
            best = nothing()
            for at in range(0, p.length, lanes):
                best = improved(best, p.source + (row * p.length + at) * size, p.length - at, at)
            store_winner(p.target + row * index_size, best)

    def columns(p: Search) -> None:
        for plane in range(p.outer):
            for x in range(0, p.inner, lanes):
                best = nothing()
                for at in range(p.length):
                    address = p.source + ((plane * p.length + at) * p.inner + x) * size
                    best = improved(best, address, p.inner - x, at)
                store_all(p.target + (plane * p.inner + x) * index_size, best, p.inner - x)

    return rows if along_rows else columns


@subroutine
def _replace_lowest(heap: int, count: int, entry: int) -> None:
    at = 0
    while 2 * at + 1 < count:
        child = 2 * at + 1
        if child + 1 < count and int64_at(heap, child + 1) < int64_at(heap, child):
            child += 1
        if int64_at(heap, child) >= entry:
            break
        set_int64(heap, at, int64_at(heap, child))
        at = child
    set_int64(heap, at, entry)


@Kernel
def top(dtype: str, index_dtype: str, lower_index_first: bool) -> Callable[[Top], None]:
    """For elements of at most 32 bits: one int64 holds an element's merit, and below it its position."""
    size, index_size, flip = size_of(dtype), size_of(index_dtype), _LAST if lower_index_first else 0

    @staged
    def entry_at(row: Value, at: Value) -> Value:
        return _merit(load_scalar(row + at * size, dtype), dtype, True).to(I64) << 32 | at ^ flip

    @staged
    def give(p: Any, place: Value, row: Value, entry: Value) -> None:
        at = entry & _LAST ^ flip
        store(p.values + place * size, load_scalar(row + at * size, dtype))
        store(p.indices + place * index_size, at.to(ELEMENTS[index_dtype]))

    def run(p: Top) -> None:
        for number in range(p.rows):
            row = p.source + number * p.length * size
            for at in range(p.k):
                set_int64(p.heap, at, -(2**63))
            for at in range(p.length):
                entry = entry_at(row, at)
                if entry > int64_at(p.heap, 0):
                    _replace_lowest(p.heap, p.k, entry)
            for rank in range(p.k - 1, -1, -1):
                give(p, number * p.k + rank, row, int64_at(p.heap, 0))
                _replace_lowest(p.heap, rank, int64_at(p.heap, rank))

    return run
