"""Pixels times packed weights: the kernel behind convolutions, dense layers and matrix products."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native import dots
from nnsched.kernels.cpu.native.ending import PIXEL_BYTES, SOURCE, Ending, Output, finish, pixel_offset
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int32_at, load, prefetch
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import F32, Value


class Repeat(NamedTuple):
    """Several products of one shape, and the bytes from each to the next."""

    times: int = 1
    source: int = 0
    weights: int = 0
    target: int = 0


class Product(NamedTuple):
    """A tap is a run of `tap_bytes` that is contiguous in the source, at one offset from each pixel.

    The weights come in panels of `columns` vectors: the first sums, a row for each step, then any scales.
    """

    source: Address
    pixels: Address
    tiles: int
    taps: Address
    tap_count: int
    tap_bytes: int
    weights: Address
    panels: int
    panel_bytes: int
    prefetch_step: int
    repeat: Repeat
    out: Output


@Kernel
def product(rows: int, columns: int, dot: dots.Dot, ending: Ending) -> Callable[[Product], None]:
    vector_bytes = target.current().vector_bytes
    sums_bytes, step_bytes, tile_bytes = columns * vector_bytes, columns * dot.step_bytes, rows * PIXEL_BYTES

    @staged
    def begin(weights: Value, source: Value, pixels: Value) -> Any:
        first = [load(weights + column * vector_bytes, dot.sums) for column in range(columns)]
        return [first] * rows, [source + pixel_offset(pixels, row, SOURCE) for row in range(rows)]

    @staged
    def step(tile: Any, sources: Any, offset: Value, weights: Value) -> Any:
        factors = [dots.load_weights(dot, weights + column * dot.step_bytes) for column in range(columns)]

        def add(sums: Any, source: Value) -> list[Value]:
            return [
                dots.accumulate(dot, each, source, factor) for each, factor in zip(sums, factors, strict=True)
            ]

        return [add(sums, dots.load_source(dot, at + offset)) for sums, at in zip(tile, sources, strict=True)]

    @staged
    def end(out: Any, shift: Value, tile: Any, weights: Value, pixels: Value, vector: Value) -> None:
        if dot.is_scaled:
            scales = [load(weights + column * vector_bytes) for column in range(columns)]
            tile = [[each.to(F32) * scale for each, scale in zip(sums, scales, strict=True)] for sums in tile]
        finish(ending, out._replace(target=out.target + shift), tile, pixels, vector)

    def run(p: Product) -> None:
        for turn in range(p.repeat.times):
            for panel in range(p.panels):
                start = p.weights + turn * p.repeat.weights + panel * p.panel_bytes
                ahead = start + p.panel_bytes  # The next panel arrives while this one works.
                for number in range(p.tiles):
                    pixels = p.pixels + number * tile_bytes
                    tile, sources = begin(start, p.source + turn * p.repeat.source, pixels)
                    weights = start + sums_bytes
                    for tap in range(p.tap_count):
                        offset = int32_at(p.taps, tap)
                        stop = offset + p.tap_bytes
                        while True:
                            tile = step(tile, sources, offset, weights)
                            prefetch(ahead)
                            ahead += p.prefetch_step
                            weights += step_bytes
                            offset += 4
                            if offset >= stop:
                                break
                    end(p.out, turn * p.repeat.target, tile, weights, pixels, panel * columns)

    return run
