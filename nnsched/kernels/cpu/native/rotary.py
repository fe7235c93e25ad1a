"""Rotary embedding, which turns pairs of a row's channels by angles from two tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import F32, Value, lane_numbers, multiply_add, select


class Strides(NamedTuple):
    """In bytes, along the three axes ahead of the channels."""

    cube: int
    plane: int
    row: int


class Rotate(NamedTuple):
    """Computes the result's rows from `first` to `stop`."""

    first: int
    stop: int
    target: Address
    source: Address
    cos: Address
    sin: Address
    source_strides: Strides
    cos_strides: Strides
    sin_strides: Strides
    planes: int
    rows: int
    depth: int
    width: int
    """The channels that turn."""


@Kernel
def rotate(dtype: str, interleaved: bool) -> Callable[[Rotate], None]:
    lanes, size = target.current().lanes, size_of(dtype)
    offset = staged(
        lambda strides, cube, plane, row: cube * strides.cube + plane * strides.plane + row * strides.row
    )
    keep = staged(lambda to, source, count: store(to, load(source, dtype, count), count))

    @staged
    def turn(
        p: Any, to: Value, source: Value, cos: Value, sin: Value, x: Value, count: Value | None = None
    ) -> None:
        def read(row: Value, at: Value) -> Value:
            return load(row + size * at, dtype, count).to(F32)

        def write(at: Value, own: Value, partner: Value) -> None:
            value = multiply_add(own, read(cos, at), partner * read(sin, at))
            store(to + size * at, value.to(ELEMENTS[dtype]), count)

        own = read(source, x)
        if interleaved:
            is_first = (lane_numbers() & 1).equals(0)
            swapped = own.pick([lane ^ 1 for lane in range(lanes)])
            write(x, own, select(is_first, -swapped, swapped))
        else:
            other = read(source, far := x + (p.width >> 1))
            write(x, own, -other)
            write(far, other, own)

    def run(p: Rotate) -> None:
        length = p.width if interleaved else p.width // 2
        whole = length - length % lanes
        for number in range(p.first, p.stop):
            rest, row = divmod(number, p.rows)
            cube, plane = divmod(rest, p.planes)
            to, source = (
                p.target + number * p.depth * size,
                p.source + offset(p.source_strides, cube, plane, row),
            )
            cos = p.cos + offset(p.cos_strides, cube, plane, row)
            sin = p.sin + offset(p.sin_strides, cube, plane, row)
            for x in range(0, whole, lanes):
                turn(p, to, source, cos, sin, x)
            if whole < length:
                turn(p, to, source, cos, sin, whole, length - whole)
            for x in range(p.width, p.depth, lanes):
                keep(to + size * x, source + size * x, p.depth - x)

    return run
