"""Convolutions and matrix products, as one tiled product that gathers its rows from an image.

Depth is counted in words: a float32, two float16s or four bytes. A block moves a slab of both operands into
shared memory, and fetches the next into registers while it multiplies. The sums then pass through shared
memory too, which adds up the slices of a deep tile and gives each thread a quad of neighbouring channels.
"""

from collections.abc import Callable
from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.epilogue import Epilogue, Output, finish
from nnsched.kernels.cuda.native.language import (
    WARP,
    Divisor,
    Pointer,
    Variable,
    barrier,
    block,
    divide,
    integer,
    loop,
    matrix_product,
    memory,
    shared,
    thread,
    to_halves,
    when,
)
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor, decoded, elements, read
from nnsched.kernels.cuda.native.windows import Image, locate, window_of
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.value import F32, I32, Value, at_most, constant, multiply_add, select

PER_WORD = {"float32": 1, "float16": 2, "int8": 4}
"""By the type that is multiplied. The last two go to the matrix units."""
SLICE_WORDS = 16
_WARP_COLUMNS = 32
_ONES = 0x01010101


class Tile(NamedTuple):
    """How a block's warps lie: down the rows, across the columns, and in slices of the depth."""

    warp_rows: int
    down: int
    across: int
    slices: int

    @property
    def rows(self) -> int:
        return self.warp_rows * self.down

    @property
    def columns(self) -> int:
        return _WARP_COLUMNS * self.across

    @property
    def threads(self) -> int:
        return WARP * self.down * self.across * self.slices


class Reading(NamedTuple):
    storage: str
    width: int
    """Elements in one load. It divides a group's channels."""
    pointwise: bool


class Gemm(NamedTuple):
    """A part is a group of a convolution, or one of a batch of matrices. Steps go from one to the next."""

    image: Image
    rows: int
    columns: int
    depth: int
    group_inputs: Divisor
    row_tiles: Divisor
    column_tiles: Divisor
    weights: Address
    """As [part, column, word]. A column's words are padded with zeros to whole quads."""
    words: int
    weights_zero: int
    biases: Tensor
    multipliers: Tensor
    source_step: int
    weights_step: int
    pixel_step: int
    channel_step: int
    out: Output


Quads = Callable[[], list[list[Value]]]
"""Finishes a fetch. Until then nothing waits for its loads."""


def gemm(p: Any, unit: str, tile: Tile, reading: Reading, epilogue: Epilogue, has_zero: bool) -> None:
    rest, tile_column = divide(block(), p.column_tiles)
    part, tile_row = divide(rest, p.row_tiles)
    top, left, slab = tile_row * tile.rows, tile_column * tile.columns, SLICE_WORDS * tile.slices
    # These pitches put the rows that are read together in different banks.
    pitch = slab + 4 if unit == "float32" else slab | 16
    sum_pitch, element = tile.columns + 8, I32 if unit == "int8" else F32
    stage = shared(max((tile.rows + tile.columns) * pitch, tile.slices * tile.rows * sum_pitch), I32)

    first_line, quad = divide(thread(), slab // QUAD)
    lines = tile.threads * QUAD // slab
    pixels = [at_most(top + first_line + at, p.rows - 1) for at in range(0, tile.rows, lines)]
    columns = [at_most(left + first_line + at, p.columns - 1) for at in range(0, tile.columns, lines)]
    fetch_rows = _row_fetcher(p, unit, reading, part, pixels)

    def fetch(start: Value) -> Quads:
        rows, weights = fetch_rows(start + quad * QUAD), _fetch_weights(p, part, columns, start + quad * QUAD)
        return lambda: rows() + weights()

    def put(fetched: Quads) -> None:
        for at, words in enumerate(fetched()):
            stage.store((first_line + at * lines) * pitch + quad * QUAD, words)
        barrier()

    warp, lane = divide(thread(), WARP)
    rest, warp_column = divide(warp, tile.across)
    slice_, warp_row = divide(rest, tile.down)
    group, member = divide(lane, 4)
    row, column = warp_row * tile.warp_rows, warp_column * _WARP_COLUMNS
    a, b = (line * pitch + slice_ * SLICE_WORDS for line in (row, column + tile.rows))
    # sums[i][2j + e] is row 8i + group and column 8j + 2 * member + e. A last pair adds up the row itself.
    width = _WARP_COLUMNS // 4
    sums = [
        [Variable(constant(0, element)) for _ in range(width + 2 * has_zero)]
        for _ in range(tile.warp_rows // 8)
    ]

    put(fetch(integer(0)))
    for start in loop(0, p.words, slab):
        following = fetch(start + slab)
        if unit == "float32":
            _multiply_floats(Pointer(stage.base, F32), a + group * pitch, b + member * 2 * pitch, pitch, sums)
        else:
            own = group * pitch + member * QUAD
            _multiply_matrices(stage, a + own, b + own, pitch, sums)
        barrier()
        with when(start + slab < p.words):
            put(following)

    partial = Pointer(stage.base, element)
    for i, line in enumerate(sums):
        values = [each.value - line[-1].value * p.weights_zero if has_zero else each.value for each in line]
        index = (slice_ * tile.rows + row + group + 8 * i) * sum_pitch + column + member * 2
        for j in range(width // 2):
            partial.store(index + 8 * j, values[2 * j : 2 * j + 2])
    barrier()
    _store(p, tile, epilogue, partial, sum_pitch, part, top, left)


def _row_fetcher(
    p: Any, unit: str, reading: Reading, part: Value, pixels: list[Value]
) -> Callable[[Value], Quads]:
    """Gives the function that starts to load a quad of words for each pixel, from some depth on."""
    image, per_word = p.image, PER_WORD[unit]
    windows = [] if reading.pointwise else [window_of(image, pixel) for pixel in pixels]
    in_words = unit == "int8" and reading.width > 1

    def places(depth: Value) -> list[tuple[Value, Value]]:
        if reading.pointwise:
            return [(pixel * image.channels + depth, depth < p.depth) for pixel in pixels]
        tap, channel = divide(depth, p.group_inputs)
        down, across = divide(tap, image.across.taps)
        down, across = down * image.down.dilation, across * image.across.dilation
        found = [locate(image, picture, top + down, left + across) for picture, top, left in windows]
        return [(index + channel, inside & (depth < p.depth)) for index, inside in found]

    def load(index: Value) -> list[Value]:
        if in_words:
            return memory(image.tensor.address, I32).load(index >> 2, reading.width // 4)
        return elements(image.tensor, reading.storage).load(index, reading.width)

    def convert(stored: Value, present: Value, depth: Value) -> Value:
        if unit != "int8":
            return select(present, decoded(image.tensor, reading.storage, stored), 0)
        spread = _ONES if in_words else 1
        padding = select(depth < p.depth, image.tensor.zero * spread, 0)
        return select(present, stored.to(I32, unsigned=True) ^ image.tensor.flip * spread, padding)

    def pack(values: list[Value]) -> Value:
        if unit == "int8":
            return reduce(or_, (value << 8 * at for at, value in enumerate(values)))
        return to_halves(*values) if unit == "float16" else values[0].bits_as(I32)

    def fetch(word: Value) -> Quads:
        loaded: list[list[tuple[Value, Value, Value]]] = [[] for _ in pixels]
        for offset in range(0, QUAD * per_word, reading.width):
            depth = word * per_word + offset
            for line, (index, present) in zip(loaded, places(depth), strict=True):
                stored = load(select(present, index + part * p.source_step, 0))
                line += [(each, present, depth) for each in stored]

        def words(line: list[tuple[Value, Value, Value]]) -> list[Value]:
            values, size = [convert(*each) for each in line], len(line) // QUAD
            return [pack(values[at : at + size]) for at in range(0, len(values), size)]

        return lambda: list(map(words, loaded))

    return fetch


def _fetch_weights(p: Any, part: Value, columns: list[Value], word: Value) -> Quads:
    present, weights = word < p.words, memory(p.weights, I32)
    first = part * p.weights_step + select(present, word, 0)
    loaded = [weights.load(first + column * p.words, QUAD) for column in columns]
    return lambda: [[select(present, each, 0) for each in quad] for quad in loaded]


def _multiply_floats(stage: Pointer, a: Value, b: Value, pitch: int, sums: list[list[Variable]]) -> None:
    totals = [[each.value for each in line] for line in sums]
    for word in range(0, SLICE_WORDS, QUAD):
        columns = [stage.load(b + ((j // 2 * 8 + j % 2) * pitch + word), QUAD) for j in range(len(sums[0]))]
        for i, line in enumerate(totals):
            for at, x in enumerate(stage.load(a + (8 * i * pitch + word), QUAD)):
                line[:] = [multiply_add(x, y[at], total) for y, total in zip(columns, line, strict=True)]
    for variables, line in zip(sums, totals, strict=True):
        for variable, total in zip(variables, line, strict=True):
            variable.value = total


def _multiply_matrices(stage: Pointer, a: Value, b: Value, pitch: int, sums: list[list[Variable]]) -> None:
    """The order of the depth is free if both operands share it, so one load feeds two instructions."""
    columns = [stage.load(b + column * pitch, QUAD) for column in range(0, _WARP_COLUMNS, 8)]
    columns += [[integer(_ONES)] * QUAD] * (len(sums[0]) // 2 - len(columns))
    for i in range(0, len(sums), 2):
        upper, lower = (stage.load(a + 8 * line * pitch, QUAD) for line in (i, i + 1))
        for j, y in enumerate(columns):
            variables = sums[i][2 * j : 2 * j + 2] + sums[i + 1][2 * j : 2 * j + 2]
            totals = [each.value for each in variables]
            for at in (0, 2):
                totals = matrix_product(
                    [upper[at], lower[at], upper[at + 1], lower[at + 1]], y[at : at + 2], totals
                )
            for variable, total in zip(variables, totals, strict=True):
                variable.value = total


def _store(
    p: Any, tile: Tile, epilogue: Epilogue, partial: Pointer, pitch: int, part: Value, top: Value, left: Value
) -> None:
    first_row, quad = divide(thread(), tile.columns // QUAD)
    column, is_integer = left + quad * QUAD, partial.element == I32
    channel, count = part * p.channel_step + column, p.columns - column
    biases = read(p.biases, "int32" if is_integer else "float32", channel, count)
    multipliers = read(p.multipliers, "float32", channel, count) if is_integer else []
    for row in loop(first_row, at_most(p.rows - top, tile.rows), tile.threads * QUAD // tile.columns):
        slices = [
            partial.load((row + at * tile.rows) * pitch + quad * QUAD, QUAD) for at in range(tile.slices)
        ]
        totals = [reduce(add, terms) for terms in zip(*slices, biases, strict=True)]
        if is_integer:
            totals = [total.to(F32) * each for total, each in zip(totals, multipliers, strict=True)]
        finish(epilogue, p.out, part * p.pixel_step + top + row, channel, count, totals)
