"""Kernels that combine many elements into one: pooling, and reductions along an axis."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.numbers import Storage, read, write
from nnsched.kernels.lowering.coding import Coding
from nnsched.kernels.lowering.formulas import maximum, minimum
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import (
    F32,
    F64,
    Value,
    across,
    constant,
    first_lane,
    intrinsic,
    lanes_below,
    select,
    splat,
)


class Statistic(NamedTuple):
    neutral: float
    combine: Callable[[Value, Value], Value]
    term: Callable[[Value], Value] = lambda x: x
    conclude: Callable[[Value, Value], Value] = lambda total, count: total

    def start(self) -> Value:
        return splat(constant(self.neutral, F32))


STATISTICS = {
    "sum": Statistic(0, Value.__add__),
    "mean": Statistic(0, Value.__add__, conclude=Value.__truediv__),
    "rms": Statistic(
        0, Value.__add__, lambda x: x * x, lambda total, count: intrinsic("sqrt", total / count)
    ),
    "product": Statistic(1, Value.__mul__),
    "max": Statistic(-math.inf, maximum),
    "min": Statistic(math.inf, minimum),
}


class Windows(NamedTuple):
    """Along one axis of an image."""

    extent: int
    outputs: int
    taps: int
    stride: int
    before: int


class Pool(NamedTuple):
    """Computes the rows from `first` to `stop`, which are counted through all the images of the batch."""

    target: Address
    source: Address
    first: int
    stop: int
    down: Windows
    across: Windows
    channels: int
    source_coding: Coding
    target_coding: Coding


@subroutine
def _window(windows: Windows, at: int) -> tuple[int, int]:
    start = at * windows.stride - windows.before
    return max(start, 0), min(start + windows.taps, windows.extent)


class Reduce(NamedTuple):
    """From [outer, length, inner] to [outer, inner], for the first `width` along the last axis."""

    target: Address
    source: Address
    outer: int
    length: int
    inner: int
    width: int
    source_coding: Coding
    target_coding: Coding


def _steps(name: str, source: Storage, result: Storage) -> tuple[staged, staged, staged]:
    statistic = STATISTICS[name]

    def add(p: Any, total: Value, address: Value, count: Value) -> Value:
        return statistic.combine(total, statistic.term(read(source, p.source_coding, address, count)))

    def conclude(p: Any, address: Value, total: Value, terms: Value, count: Value | None = None) -> None:
        write(result, p.target_coding, address, statistic.conclude(total, terms), count)

    return staged(statistic.start), staged(add), staged(conclude)


@Kernel
def pool(name: str, storage: Storage) -> Callable[[Pool], None]:
    lanes, size = target.current().lanes, storage.size
    start, add, conclude = _steps(name, storage, storage)

    def run(p: Pool) -> None:
        pixel_bytes = p.channels * size
        to, row_bytes = p.target + p.first * p.across.outputs * pixel_bytes, p.across.extent * pixel_bytes
        for y in range(p.first, p.stop):
            image = p.source + y // p.down.outputs * p.down.extent * row_bytes
            top, bottom = _window(p.down, y % p.down.outputs)
            for x in range(p.across.outputs):
                left, right = _window(p.across, x)
                for channel in range(0, p.channels, lanes):
                    total, count = start(), p.channels - channel
                    for row in range(top, bottom):
                        line = image + row * row_bytes + channel * size
                        for column in range(left, right):
                            total = add(p, total, line + column * pixel_bytes, count)
                    conclude(p, to + channel * size, total, (bottom - top) * (right - left), count)
                to += pixel_bytes

    return run


_BATCH = 32
"""Terms are combined in float32 batches, which overlap in time. Their total is kept in float64."""
_widen, _narrow = staged(lambda part: part.to(F64)), staged(lambda total: total.to(F32))


@Kernel
def reduce_columns(name: str, source: Storage, result: Storage) -> Callable[[Reduce], None]:
    """Each lane has a result of its own."""
    lanes, source_size, result_size = target.current().lanes, source.size, result.size
    start, add, conclude = _steps(name, source, result)
    combine = staged(STATISTICS[name].combine)

    def run(p: Reduce) -> None:
        for i in range(p.outer):
            for x in range(0, p.width, lanes):
                column, total = p.source + (i * p.length * p.inner + x) * source_size, _widen(start())
                for first in range(0, p.length, _BATCH):
                    part = start()
                    for j in range(first, min(first + _BATCH, p.length)):
                        part = add(p, part, column + j * p.inner * source_size, p.width - x)
                    total = combine(total, _widen(part))
                conclude(p, p.target + (i * p.inner + x) * result_size, _narrow(total), p.length, p.width - x)

    return run


@Kernel
def reduce_rows(name: str, source: Storage, result: Storage) -> Callable[[Reduce], None]:
    """For an `inner` of 1: all lanes work on one result."""
    lanes, source_size, result_size = target.current().lanes, source.size, result.size
    start, add, conclude = _steps(name, source, result)
    combine = staged(STATISTICS[name].combine)
    add_some = staged(lambda p, total, at, count: select(lanes_below(count), add(p, total, at, count), total))
    join_lanes = staged(lambda total: first_lane(across(total, combine)))

    def run(p: Reduce) -> None:
        for i in range(p.outer):
            row, total = p.source + i * p.length * source_size, _widen(start())
            for first in range(0, p.length, _BATCH * lanes):
                part = start()
                for x in range(first, min(first + _BATCH * lanes, p.length), lanes):
                    part = add_some(p, part, row + x * source_size, p.length - x)
                total = combine(total, _widen(part))
            conclude(p, p.target + i * result_size, join_lanes(_narrow(total)), p.length)

    return run
