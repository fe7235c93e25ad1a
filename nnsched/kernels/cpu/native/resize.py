"""Resizes an image by tables of where each row and column comes from, and writes those tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.numbers import Storage, read, write
from nnsched.kernels.lowering.coding import Coding
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import float32_at, int32_at, load, set_float32, set_int32, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import F32, Value, multiply_add

BLEND_BYTES = 12
"""A table has, for each output, two int32 offsets in the source and the second one's float32 weight."""


class Resize(NamedTuple):
    target: Address
    source: Address
    down: Address
    rows: int
    across: Address
    columns: int
    channels: int
    coding: Coding


class Blends(NamedTuple):
    """The table for one axis. It goes on through several `images`. Strides are in bytes."""

    table: Address
    inputs: int
    outputs: int
    stride: int
    images: int
    image_stride: int
    aligns_corners: int
    shift: float
    """From a pixel's edge to its centre: 0 or a half."""


@staged
def _position(p: Any, output: Value, corner: Value) -> Any:
    """In float32, whose rounding decides ties as the operation's definition does."""
    return (output.to(F32) + p.shift) * ((p.inputs - corner).to(F32) / (p.outputs - corner).to(F32))


@Kernel
def list_blends(bilinear: bool) -> Callable[[Blends], None]:
    def run(p: Blends) -> None:
        corner = int(p.aligns_corners != 0 and p.outputs > 1)
        for at in range(p.outputs):
            position = _position(p, at, corner)
            exact = max(position - p.shift, 0.0) if bilinear else position + 0.5 * p.aligns_corners
            first = int(exact)
            second = first + int(exact > first)
            for image in range(p.images):
                entry = p.table + (image * p.outputs + at) * BLEND_BYTES
                set_int32(entry, 0, image * p.image_stride + min(first, p.inputs - 1) * p.stride)
                set_int32(entry, 1, image * p.image_stride + min(second, p.inputs - 1) * p.stride)
                set_float32(entry, 2, exact - first)

    return run


@subroutine
def _blend_at(table: int, at: int) -> tuple[int, int, float]:
    entry = table + at * BLEND_BYTES
    return int32_at(entry, 0), int32_at(entry, 1), float32_at(entry, 2)


@Kernel
def resize(bilinear: bool, storage: Storage) -> Callable[[Resize], None]:
    lanes, size = target.current().lanes, storage.size

    @staged
    def sample(p: Any, to: Value, source: Value, down: Any, across: Any, count: Value) -> None:
        def blend(first: Value, second: Value, weight: Value) -> Value:
            return multiply_add(second, weight, first * (1 - weight))

        def row(offset: Value) -> Value:
            left, right = (read(storage, p.coding, source + offset + column, count) for column in across[:2])
            return blend(left, right, across[2])

        if bilinear:
            write(storage, p.coding, to, blend(row(down[0]), row(down[1]), down[2]), count)
        else:
            store(to, load(source + down[0] + across[0], storage.dtype, count), count)

    def run(p: Resize) -> None:
        to = p.target
        for y in range(p.rows):
            down = _blend_at(p.down, y)
            for x in range(p.columns):
                across = _blend_at(p.across, x)
                for channel in range(0, p.channels, lanes):
                    sample(
                        p, to + channel * size, p.source + channel * size, down, across, p.channels - channel
                    )
                to += p.channels * size

    return run
