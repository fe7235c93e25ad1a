"""Depthwise convolution, from float32 planes that each hold one vector of every pixel's channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.ending import PIXEL_BYTES, SOURCE, Ending, Output, finish, pixel_offset
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int32_at, load
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import Value, multiply_add


class Depthwise(NamedTuple):
    """A tile is `width` neighbours in one row. A run is `span` neighbouring taps, at one offset.

    Each plane's weights are its bias, then its taps. A row's last tile reads past the row's end.
    """

    source: Address
    plane_bytes: int
    planes: int
    pixels: Address
    tiles: int
    runs: Address
    run_count: int
    weights: Address
    out: Output


@Kernel
def depthwise(width: int, span: int, stride: int, ending: Ending) -> Callable[[Depthwise], None]:
    vector_bytes = target.current().vector_bytes

    @staged
    def begin(weights: Value, plane: Value, pixels: Value) -> Any:
        return [load(weights)] * width, plane + pixel_offset(pixels, 0, SOURCE)

    @staged
    def step(tile: Any, source: Value, weights: Value) -> Any:
        """Loads each input once, for all the outputs that need it."""
        sums, factors = list(tile), [load(weights + tap * vector_bytes) for tap in range(span)]
        for at in sorted({x * stride + tap for x in range(width) for tap in range(span)}):
            value = load(source + at * vector_bytes)
            for x in range(width):
                if 0 <= at - x * stride < span:
                    sums[x] = multiply_add(value, factors[at - x * stride], sums[x])
        return sums

    @staged
    def end(out: Any, tile: Any, pixels: Value, plane: Value) -> None:
        finish(ending, out, [[each] for each in tile], pixels, plane)

    def run(p: Depthwise) -> None:
        for plane in range(p.planes):
            weights = p.weights + plane * (1 + p.run_count * span) * vector_bytes
            for number in range(p.tiles):
                pixels = p.pixels + number * width * PIXEL_BYTES
                tile, source = begin(weights, p.source + plane * p.plane_bytes, pixels)
                for at in range(p.run_count):
                    tile = step(tile, source + int32_at(p.runs, at), weights + (1 + at * span) * vector_bytes)
                end(p.out, tile, pixels, plane)

    return run
