"""Depthwise convolution, from planes that each hold one vector of every pixel's channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native import dots
from nnsched.kernels.cpu.native.epilogue import PIXEL_BYTES, SOURCE, Epilogue, Output, finish, pixel_offset
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int32_at, load
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import I32, Value


class Depthwise(NamedTuple):
    """A tile is `width` neighbours in one row. A run is `span` neighbouring taps, at one offset.

    Each plane's weights are its first sums, any scales, then a vector for each of each run's `first_taps`.
    A row's last tile reads past the row's end.
    """

    source: Address
    plane_bytes: int
    planes: int
    pixels: Address
    tiles: int
    runs: Address
    run_counts: Address
    """An int32 for each plane."""
    weights: Address
    plane_weight_bytes: int
    out: Output


def first_taps(span: int, stride: int, dot: dots.Dot) -> list[int]:
    """The tap that each vector of a run's weights starts at. Taps outside the run weigh nothing."""
    return sorted({tap for x in range(2) for tap in _taps_of(x * stride, span, dot)})


def _taps_of(pixel: int, span: int, dot: dots.Dot) -> range:
    """Quads start at even pixels, so that two outputs share the shuffle that makes one."""
    return range(-(pixel % 2) if dot.depth > 1 else 0, span, dot.depth)


def _load_pixels(dot: dots.Dot, address: Value) -> Value:
    """Each lane gets its channel of `dot.depth` neighbours."""
    if dot == dots.FLOATS:
        return load(address)
    lanes = target.current().lanes
    order = [pixel * lanes + lane for lane in range(lanes) for pixel in range(dot.depth)]
    return load(address, dot.source, lanes=len(order)).pick(order).bits_as(I32, lanes)


@Kernel
def depthwise(
    width: int, span: int, stride: int, dot: dots.Dot, epilogue: Epilogue
) -> Callable[[Depthwise], None]:
    vector_bytes, taps = target.current().vector_bytes, first_taps(span, stride, dot)
    head_bytes, run_bytes = dot.other_vectors * vector_bytes, len(taps) * vector_bytes
    uses = [(x * stride + tap, x, tap) for x in range(width) for tap in _taps_of(x * stride, span, dot)]

    @staged
    def begin(weights: Value, plane: Value, pixels: Value) -> Any:
        return [load(weights, dot.sums)] * width, plane + pixel_offset(pixels, 0, SOURCE)

    @staged
    def step(tile: Any, source: Value, weights: Value) -> Any:
        """Loads each input once, for all the outputs that need it."""
        factors = {tap: load(weights + at * vector_bytes, dot.sums) for at, tap in enumerate(taps)}
        sums, values = list(tile), {}
        for pixel, x, tap in sorted(uses):
            if pixel not in values:
                values[pixel] = _load_pixels(dot, source + pixel * vector_bytes // dot.depth)
            sums[x] = dots.accumulate(dot, sums[x], values[pixel], factors[tap])
        return sums

    @staged
    def end(out: Any, tile: Any, weights: Value, pixels: Value, plane: Value) -> None:
        scales = [load(weights + vector_bytes)] if dot.is_scaled else []
        finish(epilogue, out, [[each] for each in tile], pixels, plane, scales)

    def run(p: Depthwise) -> None:
        for plane in range(p.planes):
            weights, runs = p.weights + plane * p.plane_weight_bytes, int32_at(p.run_counts, plane)
            for number in range(p.tiles):
                pixels = p.pixels + number * width * PIXEL_BYTES
                tile, source = begin(weights, p.source + plane * p.plane_bytes, pixels)
                for at in range(runs):
                    tile = step(tile, source + int32_at(p.runs, at), weights + head_bytes + at * run_bytes)
                end(p.out, tile, weights, pixels, plane)

    return run
