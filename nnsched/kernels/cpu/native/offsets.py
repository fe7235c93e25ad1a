"""What each pixel's sums lack when the weights were shifted to fit in signed bytes."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native import dots
from nnsched.kernels.cpu.native.ending import PIXEL_BYTES, SOURCE
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int32_at, load, set_int32
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import I32, I64, Value, across, constant, first_lane, splat


class Offsets(NamedTuple):
    """Writes an int32 for each pixel: `shift` times the sum of the bytes at its taps."""

    target: Address
    source: Address
    pixels: Address
    pixel_count: int
    taps: Address
    tap_count: int
    tap_bytes: int
    shift: int


@Kernel
def pixel_offsets() -> Callable[[Offsets], None]:
    vector_bytes = target.current().vector_bytes
    start = staged(lambda: splat(constant(0, I32)))
    total = staged(lambda sums: first_lane(across(sums, Value.__add__)).to(I64))

    @staged
    def add(sums: Value, address: Value, size: Value) -> Value:
        ones = splat(constant(0x01010101, I32))
        return dots.accumulate(dots.QUADS, sums, load(address, "int32", size >> 2), ones)

    def run(p: Offsets) -> None:
        for number in range(p.pixel_count):
            pixel, sums = p.source + int32_at(p.pixels + number * PIXEL_BYTES + SOURCE, 0), start()
            for tap in range(p.tap_count):
                for at in range(0, p.tap_bytes, vector_bytes):
                    sums = add(sums, pixel + int32_at(p.taps, tap) + at, p.tap_bytes - at)
            set_int32(p.target, number, total(sums) * p.shift)

    return run
