"""Kernels in which a thread makes a quad of one pixel's channels: depthwise layers, pooling and resizing."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.epilogue import Epilogue, Output, finish
from nnsched.kernels.cuda.native.formulas import library
from nnsched.kernels.cuda.native.language import (
    Divisor,
    Variable,
    block,
    divide,
    integer,
    loop,
    memory,
    real,
    thread,
    when,
)
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor, decoded, elements, read, write
from nnsched.kernels.lowering.formulas import maximum
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.value import F32, I32, Value, at_least, at_most, multiply_add, select

THREADS = 128


class Path(NamedTuple):
    """Along one axis, tap t of output i reads input `i*stride + t*dilation - before`."""

    source: int
    target: Divisor
    taps: Divisor
    stride: int
    dilation: int
    before: int


class Image(NamedTuple):
    tensor: Tensor
    channels: int
    down: Path
    across: Path


def window_of(image: Any, pixel: Value) -> tuple[Value, Value, Value]:
    """For a pixel of the output: its picture, and the top and left of its window."""
    rest, column = divide(pixel, image.across.target)
    picture, row = divide(rest, image.down.target)
    return (
        picture,
        row * image.down.stride - image.down.before,
        column * image.across.stride - image.across.before,
    )


def locate(image: Any, picture: Value, y: Value, x: Value) -> tuple[Value, Value]:
    """The index of a pixel's first channel, and whether that pixel is there rather than in the padding."""
    inside = (y >= 0) & (y < image.down.source) & (x >= 0) & (x < image.across.source)
    return ((picture * image.down.source + y) * image.across.source + x) * image.channels, inside


def _assignment(quads: Any) -> tuple[Value, Value]:
    pixel, quad = divide(block() * THREADS + thread(), quads)
    return pixel, quad * QUAD


class Depthwise(NamedTuple):
    image: Image
    pixels: int
    quads: Divisor
    multiplier: Divisor
    weights: Address
    """Float32, as [quad, 1 + taps, 4], with the biases first."""
    out: Output


def depthwise(p: Any, storage: str, in_quads: bool, taps: tuple[int, int] | None, epilogue: Epilogue) -> None:
    """Known taps are unrolled, so that all their loads are in flight together."""
    image, (pixel, channel) = p.image, _assignment(p.quads)
    source, weights = elements(image.tensor, storage), memory(p.weights, F32)
    height, width = taps or (image.down.taps.value, image.across.taps.value)

    def each_of(count: Any) -> Iterable[Value]:
        return map(integer, range(count)) if taps else loop(0, count)

    with when(pixel < p.pixels):
        picture, top, left = window_of(image, pixel)
        first = channel * (height * width + 1)
        sums = [Variable(bias) for bias in weights.load(first, QUAD)]
        inputs = [divide(at_most(channel + at, p.out.channels - 1), p.multiplier)[0] for at in range(QUAD)]
        for row in each_of(height):
            for column in each_of(width):
                y, x = top + row * image.down.dilation, left + column * image.across.dilation
                index, inside = locate(image, picture, y, x)
                index = select(inside, index, 0)
                if in_quads:
                    stored = source.load(index + channel, QUAD)
                else:
                    stored = [source.load(index + each)[0] for each in inputs]
                factors = weights.load(first + (row * width + column + 1) * QUAD, QUAD)
                for total, each, factor in zip(sums, stored, factors, strict=True):
                    value = select(inside, decoded(image.tensor, storage, each), 0)
                    total.value = multiply_add(value, factor, total.value)
        finish(epilogue, p.out, pixel, channel, p.out.channels - channel, [total.value for total in sums])


class Pool(NamedTuple):
    image: Image
    pixels: int
    quads: Divisor
    target: Tensor


def pool(p: Any, statistic: str, storage: str) -> None:
    image, (pixel, channel) = p.image, _assignment(p.quads)
    with when(pixel < p.pixels):
        picture, top, left = window_of(image, pixel)
        rows = at_least(top, 0), at_most(top + image.down.taps.value, image.down.source)
        columns = at_least(left, 0), at_most(left + image.across.taps.value, image.across.source)
        totals = [Variable(real(-math.inf if statistic == "max" else 0)) for _ in range(QUAD)]
        for y in loop(*rows):
            for x in loop(*columns):
                index = locate(image, picture, y, x)[0] + channel
                values = read(image.tensor, storage, index, image.channels - channel)
                for total, value in zip(totals, values, strict=True):
                    term = value * value if statistic == "rms" else value
                    total.value = maximum(total.value, term) if statistic == "max" else total.value + term
        area = ((rows[1] - rows[0]) * (columns[1] - columns[0])).to(F32)
        results = [total.value if statistic == "max" else total.value / area for total in totals]
        if statistic == "rms":
            results = [library("sqrt", each) for each in results]
        write(p.target, storage, pixel * image.channels + channel, image.channels - channel, results)


class Resize(NamedTuple):
    source: Tensor
    target: Tensor
    pixels: int
    quads: Divisor
    channels: int
    picture_size: int
    rows: Divisor
    columns: Divisor
    blends: Address
    """Four words for each row, then each column: the offsets of two sources, and the second's weight."""


def resize(p: Any, bilinear: bool, storage: str) -> None:
    pixel, channel = _assignment(p.quads)
    with when(pixel < p.pixels):
        rest, column = divide(pixel, p.columns)
        picture, row = divide(rest, p.rows)
        down, across = (memory(p.blends, I32).load(at * 4, 4) for at in (row, p.rows.value + column))
        first, count = picture * p.picture_size + channel, p.channels - channel

        def blended(near: list[Value], far: list[Value], weight_bits: Value) -> list[Value]:
            weight = weight_bits.bits_as(F32)
            return [a * (1 - weight) + b * weight for a, b in zip(near, far, strict=True)]

        def corner(y: int, x: int) -> list[Value]:
            return read(p.source, storage, first + down[y] + across[x], count)

        values = corner(0, 0)
        if bilinear:
            upper = blended(values, corner(0, 1), across[2])
            values = blended(upper, blended(corner(1, 0), corner(1, 1), across[2]), down[2])
        write(p.target, storage, pixel * p.channels + channel, count, values)
