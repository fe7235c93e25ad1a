"""Kernels that rescale each row by a statistic of that row."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.numbers import Storage, read, write
from nnsched.kernels.lowering.coding import Coding
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, load_scalar, size_of, store
from nnsched.kernels.simd.functions import decay
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import (
    F32,
    F64,
    Value,
    across,
    at_least,
    constant,
    first_lane,
    intrinsic,
    lanes_below,
    multiply_add,
    select,
    splat,
)


class Rows(NamedTuple):
    target: Address
    source: Address
    spare: Address
    """Room for one row of float32, in whole vectors."""
    rows: int
    length: int
    parameter: float
    """Softmax's beta, or the smallest norm."""
    source_coding: Coding
    target_coding: Coding


@Kernel
def softmax(logarithm: bool, source: Storage, result: Storage) -> Callable[[Rows], None]:
    lanes, source_size, result_size = target.current().lanes, source.size, result.size
    sums = F64 if logarithm else F32  # The logarithm of a sum just above 1 needs its last digits.
    start = staged(lambda: (splat(constant(-math.inf, F32)), splat(constant(0, sums))))
    highest = staged(lambda top: across(top, at_least))

    @staged
    def summary(total: Value) -> Value:
        total = across(total, Value.__add__)
        return splat(intrinsic("log", first_lane(total)).to(F32)) if logarithm else 1 / total

    @staged
    def fetch(p: Any, top: Value, row: Value, x: Value) -> Value:
        count = p.length - x
        value = select(
            lanes_below(count), read(source, p.source_coding, row + x * source_size, count), -math.inf
        )
        store(p.spare + 4 * x, value)
        return at_least(top, value)

    @staged
    def weigh(p: Any, total: Value, top: Value, x: Value) -> Value:
        exponent = (load(p.spare + 4 * x) - top) * p.parameter
        odds = decay(exponent)
        store(p.spare + 4 * x, exponent if logarithm else odds)
        return total + odds.to(sums)

    @staged
    def deliver(p: Any, summary: Value, row: Value, x: Value) -> None:
        value = load(p.spare + 4 * x)
        value = value - summary if logarithm else value * summary
        write(result, p.target_coding, row + x * result_size, value, p.length - x)

    def run(p: Rows) -> None:
        for row in range(p.rows):
            top, total = start()
            for x in range(0, p.length, lanes):
                top = fetch(p, top, p.source + row * p.length * source_size, x)
            top = highest(top)
            for x in range(0, p.length, lanes):
                total = weigh(p, total, top, x)
            total = summary(total)
            for x in range(0, p.length, lanes):
                deliver(p, total, p.target + row * p.length * result_size, x)

    return run


@Kernel
def unit_length(source: Storage, result: Storage) -> Callable[[Rows], None]:
    lanes, source_size, result_size = target.current().lanes, source.size, result.size
    start = staged(lambda: splat(constant(0, F32)))
    norm_of = staged(lambda p, total: at_least(intrinsic("sqrt", across(total, Value.__add__)), p.parameter))

    @staged
    def fetch(p: Any, total: Value, row: Value, x: Value) -> Value:
        count = p.length - x
        value = select(lanes_below(count), read(source, p.source_coding, row + x * source_size, count), 0.0)
        store(p.spare + 4 * x, value)
        return total + value * value

    @staged
    def deliver(p: Any, norm: Value, row: Value, x: Value) -> None:
        write(result, p.target_coding, row + x * result_size, load(p.spare + 4 * x) / norm, p.length - x)

    def run(p: Rows) -> None:
        for row in range(p.rows):
            total = start()
            for x in range(0, p.length, lanes):
                total = fetch(p, total, p.source + row * p.length * source_size, x)
            norm = norm_of(p, total)
            for x in range(0, p.length, lanes):
                deliver(p, norm, p.target + row * p.length * result_size, x)

    return run


class Standardize(NamedTuple):
    """For float32."""

    target: Address
    source: Address
    scale: Address
    bias: Address
    rows: int
    length: int
    epsilon: float


@Kernel
def standardize() -> Callable[[Standardize], None]:
    """Sums are taken about a guess at the mean, so that a large offset costs no precision."""
    lanes = target.current().lanes
    start = staged(lambda: (splat(constant(0, F32)), splat(constant(0, F32))))
    first_of = staged(lambda row: splat(load_scalar(row, "float32")))
    mean_of = staged(lambda p, total: across(total, Value.__add__) / p.length)
    moved = staged(lambda p, centre, total: centre + mean_of(p, total))
    gain_of = staged(lambda p, squares: 1 / intrinsic("sqrt", mean_of(p, squares) + p.epsilon))

    @staged
    def add(sums: Any, centre: Value, address: Value, count: Value) -> Any:
        offset = select(lanes_below(count), load(address, "float32", count) - centre, 0.0)
        return sums[0] + offset, multiply_add(offset, offset, sums[1])

    @staged
    def deliver(p: Any, centre: Value, gain: Value, row: Value, x: Value) -> None:
        value, scale, bias = (
            load(at + 4 * x, "float32", p.length - x) for at in (p.source + row, p.scale, p.bias)
        )
        store(p.target + row + 4 * x, multiply_add((value - centre) * gain, scale, bias), p.length - x)

    def run(p: Standardize) -> None:
        for row in range(0, 4 * p.rows * p.length, 4 * p.length):
            centre, sums = first_of(p.source + row), start()
            for _ in range(2):
                sums = start()
                for x in range(0, p.length, lanes):
                    sums = add(sums, centre, p.source + row + 4 * x, p.length - x)
                centre = moved(p, centre, sums[0])
            gain = gain_of(p, sums[1])
            for x in range(0, p.length, lanes):
                deliver(p, centre, gain, row, x)

    return run


class RootMeanSquare(NamedTuple):
    target: Address
    source: Address
    scale: Address
    rows: int
    length: int
    epsilon: float


@Kernel
def root_mean_square(dtype: str) -> Callable[[RootMeanSquare], None]:
    lanes, size = target.current().lanes, size_of(dtype)
    start = staged(lambda: splat(constant(0, F32)))
    gain_of = staged(
        lambda p, total: 1 / intrinsic("sqrt", across(total, Value.__add__) / p.length + p.epsilon)
    )

    @staged
    def add(total: Value, address: Value, count: Value | None = None) -> Value:
        value = load(address, dtype, count).to(F32)
        return multiply_add(value, value, total)

    @staged
    def deliver(p: Any, gain: Value, row: Value, x: Value, count: Value | None = None) -> None:
        value, scale = (load(at + size * x, dtype, count).to(F32) for at in (p.source + row, p.scale))
        store(p.target + row + size * x, (value * gain * scale).to(ELEMENTS[dtype]), count)

    def run(p: RootMeanSquare) -> None:
        whole = p.length - p.length % lanes
        for number in range(p.rows):
            row, total = number * size * p.length, start()
            for x in range(0, whole, lanes):
                total = add(total, p.source + row + size * x)
            if whole < p.length:
                total = add(total, p.source + row + size * whole, p.length - whole)
            gain = gain_of(p, total)
            for x in range(0, whole, lanes):
                deliver(p, gain, row, x)
            if whole < p.length:
                deliver(p, gain, row, whole, p.length - whole)

    return run
