"""Dynamic quantisation: each row of floats goes to 256 levels of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import (
    F32,
    I32,
    Value,
    across,
    at_least,
    at_most,
    clamp,
    constant,
    first_lane,
    intrinsic,
    splat,
)

STEP, MINUS_ZERO = -8, -4
"""Before each row of levels stand a float32 and an int32. A level means (level - zero) * step."""


class Round(NamedTuple):
    """Strides are in bytes. The target's rows are written in whole vectors."""

    target: Address
    target_stride: int
    source: Address
    source_stride: int
    rows: int
    length: int


@Kernel
def round_rows(dtype: str) -> Callable[[Round], None]:
    """As float32, it writes what the levels mean."""
    lanes = target.current().lanes
    start = staged(lambda: [splat(constant(0, F32))] * 2)

    @staged
    def widen(ends: Any, address: Value, count: Value) -> Any:
        value = load(address, "float32", count)
        return [at_most(ends[0], value), at_least(ends[1], value)]

    @staged
    def levels(ends: Any, to: Value) -> Any:
        low = across(ends[0], at_most)
        span = at_least(across(ends[1], at_least) - low, 1e-30)
        gain, step = 255 / span, span / 255
        minus_zero = intrinsic("rint", low * gain)
        store(to + STEP, first_lane(step))
        store(to + MINUS_ZERO, first_lane(minus_zero.to(I32)))
        return gain, step, minus_zero

    @staged
    def deliver(coding: Any, to: Value, source: Value, x: Value, count: Value) -> None:
        gain, step, minus_zero = coding
        steps = intrinsic("rint", load(source + 4 * x, "float32", count) * gain)
        steps = clamp(steps, minus_zero, minus_zero + 255)
        stored = steps * step if dtype == "float32" else (steps - minus_zero).to(I32).to(ELEMENTS[dtype])
        store(to + x * size_of(dtype), stored)

    def run(p: Round) -> None:
        for row in range(p.rows):
            to, source, ends = p.target + row * p.target_stride, p.source + row * p.source_stride, start()
            for x in range(0, p.length, lanes):
                ends = widen(ends, source + 4 * x, p.length - x)
            coding = levels(ends, to)
            for x in range(0, p.length, lanes):
                deliver(coding, to, source, x, p.length - x)

    return run
