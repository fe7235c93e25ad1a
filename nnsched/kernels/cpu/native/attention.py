"""Attention, which reads its operands where they lie.

A block of queries has one in each lane, so keys and values need no packing, and softmax no shuffles.
A few queries would leave most lanes idle, so they go one at a time, with the lanes along the depth.
Keys outside the spans of all the queries at hand are not read.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.graph.sizes import larger
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import float32_at, int32_at, load, load_scalar, set_float32, set_int32, store
from nnsched.kernels.simd.functions import decay, tanh
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import (
    F32,
    Value,
    across,
    at_least,
    at_most,
    constant,
    lanes_below,
    multiply_add,
    select,
    splat,
    totals,
)

_COLUMNS = 2


class Operand(NamedTuple):
    """Strides are in bytes. Only a mask's columns may be other than neighbours."""

    address: Address
    batch: int
    head: int
    row: int
    column: int


class Attend(NamedTuple):
    """Computes the blocks from `first` to `stop`, which are counted by batch, head and then query."""

    first: int
    stop: int
    result: Address
    query: Operand
    key: Operand
    value: Operand
    mask: Operand
    spans: Operand
    bounds: Address
    """Room for two integers for each query of a block."""
    spare: Address
    heads: int
    group: int
    """The heads that share a key head."""
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    excluding: float
    """A mask of this or less replaces the score."""
    causal: int
    nan_to_zero: int
    softcap: float


def block_queries() -> int:
    return _COLUMNS * target.current().lanes


def few_queries() -> int:
    """Up to this many are quicker one at a time."""
    return block_queries() * 3 // 8


def _tile_rows() -> int:
    return target.current().registers // 4


def spare_bytes(keys: int, depth: int, value_depth: int) -> int:
    return 4 * block_queries() * (depth + larger(keys, value_depth) + keys + 2 * _tile_rows())


def _filled(number: float) -> Value:
    return splat(constant(number, F32))


def _score(p: Any, product: Value, mask: Value) -> Value:
    return select(mask <= p.excluding, mask, multiply_add(product, p.scale, mask))


def _capping() -> subroutine:
    """Squeezes products in place, a whole vector at a time. They are left to be scaled as any others are."""
    lanes = target.current().lanes

    @staged
    def squeeze(p: Any, at: Value) -> None:
        store(at, tanh(load(at) * (p.scale / p.softcap)) * (p.softcap / p.scale))

    @subroutine
    def cap(p: Attend, products: int, count: int) -> None:
        for at in range(0, count if p.softcap > 0 and p.scale != 0 else 0, lanes):
            squeeze(p, products + 4 * at)

    return cap


def _finite(top: Value) -> Value:
    return select(top.equals(-math.inf), 0.0, top)


def _products_with_keys() -> subroutine:
    """Writes a query's product with each key, and then some padding."""
    lanes = target.current().lanes
    rows = min(lanes, 8)
    finish = staged(lambda to, tile: store(to, totals(tile)))

    @staged
    def begin(p: Any, key: Value, first: Value, keys: Value) -> Any:
        return [_filled(0)] * rows, [key + at_most(first + row, keys - 1) * p.key.row for row in range(rows)]

    @staged
    def step(tile: Any, starts: Any, query: Value, at: Value, count: Value | None = None) -> Any:
        own, *others = (load(start + 4 * at, "float32", count) for start in (query, *starts))
        return [multiply_add(own, other, total) for other, total in zip(others, tile, strict=True)]

    @subroutine
    def products(p: Attend, to: int, query: int, key: int, keys: int) -> None:
        whole = p.depth // lanes * lanes
        for first in range(0, keys, rows):
            tile, starts = begin(p, key, first, keys)
            for at in range(0, whole, lanes):
                tile = step(tile, starts, query, at)
            if whole < p.depth:
                tile = step(tile, starts, query, whole, p.depth - whole)
            finish(to + 4 * first, tile)

    return products


def _sum_of_values(columns: int, *, is_whole: bool) -> subroutine:
    """Writes some vectors of a query's result, from channel `first` on. It skips negative weights."""
    offsets = range(0, columns * target.current().lanes, target.current().lanes)
    begin = staged(lambda: [_filled(0)] * columns)

    @staged
    def step(tile: Any, weight: Value, row: Value, left: Value) -> Any:
        values = (load(row + 4 * at, "float32", None if is_whole else left - at) for at in offsets)
        return [multiply_add(value, weight, total) for value, total in zip(values, tile, strict=True)]

    @staged
    def finish(to: Value, tile: Any, gain: Value, left: Value) -> None:
        for at, total in zip(offsets, tile, strict=True):
            store(to + 4 * at, select(gain.equals(0), 0.0, total * gain), None if is_whole else left - at)

    @subroutine
    def add_up(p: Attend, to: int, weights: int, value: int, keys: int, first: int, gain: Any) -> None:
        tile, left = begin(), p.value_depth - first
        for at in range(keys):
            weight = float32_at(weights, at)
            if not weight < 0:
                tile = step(tile, weight, value + at * p.value.row + 4 * first, left)
        finish(to + 4 * first, tile, gain, left)

    return add_up


def _one_query() -> subroutine:
    """It never reads the value of a key that the mask left with no weight."""
    lanes, products, cap = target.current().lanes, _products_with_keys(), _capping()
    wide, narrow = min(8 * lanes, 64), 4 * lanes
    add_wide = _sum_of_values(wide // lanes, is_whole=True)
    add_narrow = _sum_of_values(narrow // lanes, is_whole=False)
    start = staged(lambda: (_filled(-math.inf), _filled(0)))
    highest = staged(lambda top: _finite(across(top, at_least)))

    def mask_of(p: Any, mask: Value, at: Value, keys: Value) -> Value:
        varies = p.mask.column > 0
        row = load(mask + at * p.mask.column, "float32", select(varies, keys - at, 0))
        return select(lanes_below(keys - at), select(varies, row, load_scalar(mask, "float32")), -math.inf)

    @staged
    def score(p: Any, top: Value, scores: Value, mask: Value, at: Value, keys: Value) -> Value:
        store(scores + 4 * at, own := _score(p, load(scores + 4 * at), mask_of(p, mask, at, keys)))
        return at_least(top, own)

    @staged
    def weigh(p: Any, total: Value, top: Value, scores: Value, mask: Value, at: Value, keys: Value) -> Value:
        odds = decay(load(scores + 4 * at) - top)
        store(
            scores + 4 * at, select((mask_of(p, mask, at, keys) <= p.excluding) & odds.equals(0), -1.0, odds)
        )
        return total + odds

    @staged
    def gain_of(p: Any, total: Value) -> Value:
        gain = 1 / at_least(across(total, Value.__add__), 1.0)
        return select(p.nan_to_zero > 0, select(gain.equals(gain), gain, 0.0), gain)

    @subroutine
    def one(p: Attend, to: int, query: int, key: int, value: int, mask: int, keys: int, scores: int) -> None:
        products(p, scores, query, key, keys)
        cap(p, scores, keys)
        top, total = start()
        for at in range(0, keys, lanes):
            top = score(p, top, scores, mask, at, keys)
        top = highest(top)
        for at in range(0, keys, lanes):
            total = weigh(p, total, top, scores, mask, at, keys)
        gain, whole = gain_of(p, total), p.value_depth // wide * wide
        for first in range(0, whole, wide):
            add_wide(p, to, scores, value, keys, first, gain)
        for first in range(whole, p.value_depth, narrow):
            add_narrow(p, to, scores, value, keys, first, gain)

    return one


def _block_of_queries() -> subroutine:
    """A line is a number for each query of the block.

    It gives the address of a line for each channel of the result, and leaves a line of gains for those
    at `p.spare`. A gain is NaN if anything in that query's result is not finite. `p.bounds` is two lines of
    integers: each query's first key, and the one after its last.
    """
    lanes, rows, block = target.current().lanes, _tile_rows(), block_queries()
    line_bytes, cap = 4 * block, _capping()

    def read(line: Value, dtype: str = "float32") -> list[Value]:
        return [load(line + 4 * lanes * column, dtype) for column in range(_COLUMNS)]

    def write(line: Value, vectors: Any) -> None:
        for column, vector in enumerate(vectors):
            store(line + 4 * lanes * column, vector)

    @staged
    def begin(matrix: Value, first: Value, count: Value, stride: Value) -> Any:
        starts = [matrix + at_most(first + row, count - 1) * stride for row in range(rows)]
        return [[_filled(0)] * _COLUMNS] * rows, starts

    @staged
    def step(tile: Any, starts: Any, offset: Value, line: Value) -> Any:
        factors, numbers = read(line), (splat(load_scalar(start + offset, "float32")) for start in starts)
        return [
            list(map(multiply_add, [x] * _COLUMNS, factors, sums))
            for x, sums in zip(numbers, tile, strict=True)
        ]

    @staged
    def end(to: Value, tile: Any) -> None:
        for row, sums in enumerate(tile):
            write(to + row * line_bytes, sums)

    @subroutine
    def multiply(
        to: int, matrix: int, count: int, stride: int, steps: int, step_bytes: int, lines: int
    ) -> None:
        for first in range(0, count, rows):
            tile, starts = begin(matrix, first, count, stride)
            for at in range(steps):
                tile = step(tile, starts, at * step_bytes, lines + at * line_bytes)
            end(to + first * line_bytes, tile)

    start = staged(lambda: ([_filled(-math.inf)] * _COLUMNS, [_filled(0)] * _COLUMNS))
    spread = staged(lambda line, address: write(line, [splat(load_scalar(address, "float32"))] * _COLUMNS))
    finite = staged(lambda tops: list(map(_finite, tops)))
    taint = staged(lambda sums, line: list(map(multiply_add, read(line), [0.0] * _COLUMNS, sums)))
    invert = staged(lambda line, sums: write(line, [1 / at_least(total, 1.0) for total in sums]))

    @staged
    def score(p: Any, tops: Any, line: Value, mask: Value, key: Value) -> Any:
        columns = read(line), read(mask), read(p.bounds, "int32"), read(p.bounds + line_bytes, "int32")
        scores = [
            select((first <= key) & (stop > key), _score(p, product, added), -math.inf)
            for product, added, first, stop in zip(*columns, strict=True)
        ]
        write(line, scores)
        return list(map(at_least, tops, scores))

    @staged
    def weigh(sums: Any, tops: Any, line: Value) -> Any:
        write(line, odds := [decay(x - top) for x, top in zip(read(line), tops, strict=True)])
        return list(map(Value.__add__, sums, odds))

    @subroutine
    def many(p: Attend, query: int, key: int, value: int, mask: int, count: int) -> int:
        first, stop = p.keys, 0
        for lane in range(count):
            first, stop = min(first, int32_at(p.bounds, lane)), max(stop, int32_at(p.bounds, block + lane))
        keys, mask = stop - first, mask + first * p.mask.column
        key, value = key + first * p.key.row, value + first * p.value.row
        scores = p.spare + p.depth * line_bytes
        others = scores + (p.keys + rows) * line_bytes
        for lane in range(block):
            row = query + min(lane, count - 1) * p.query.row
            for at in range(p.depth):
                set_float32(p.spare, at * block + lane, float32_at(row, at))
        multiply(scores, key, keys, p.key.row, p.depth, 4, p.spare)
        cap(p, scores, keys * block)

        tops, sums = start()
        for at in range(keys):
            spread(others + at * line_bytes, mask + at * p.mask.column)
        for lane in range(1, count if p.mask.row else 0):
            row = mask + lane * p.mask.row
            for at in range(keys):
                set_float32(others, at * block + lane, float32_at(row + at * p.mask.column, 0))
        for at in range(keys):
            tops = score(p, tops, scores + at * line_bytes, others + at * line_bytes, first + at)
        tops = finite(tops)
        for at in range(keys):
            sums = weigh(sums, tops, scores + at * line_bytes)

        multiply(others, value, p.value_depth, 4, keys, p.value.row, scores)
        for at in range(p.value_depth):
            sums = taint(sums, others + at * line_bytes)
        invert(p.spare, sums)
        return others

    return many


@Kernel
def attend() -> Callable[[Attend], None]:
    block, few, one, many = block_queries(), few_queries(), _one_query(), _block_of_queries()
    start_of = staged(lambda x, batch, head, row: x.address + batch * x.batch + head * x.head + row * x.row)

    def run(p: Attend) -> None:
        blocks = (p.queries + block - 1) // block
        for number in range(p.first, p.stop):
            batch, head = divmod(number // blocks, p.heads)
            first, key_head = number % blocks * block, head // p.group
            count = min(block, p.queries - first)
            query, mask = start_of(p.query, batch, head, first), start_of(p.mask, batch, head, first)
            key, value = start_of(p.key, batch, key_head, 0), start_of(p.value, batch, key_head, 0)
            for lane in range(block if count > few else count):
                own = first + min(lane, count - 1)
                span, limit = start_of(p.spans, batch, 0, own), min(p.keys, own + 1) if p.causal else p.keys
                start = min(max(int32_at(span, 0), 0), limit)
                set_int32(p.bounds, lane, start)
                set_int32(p.bounds, block + lane, min(max(int32_at(span, 1), start), limit))
            lines = many(p, query, key, value, mask, count) if count > few else 0
            for lane in range(count):
                to = p.result + 4 * ((batch * p.queries + first + lane) * p.heads + head) * p.value_depth
                gain = float32_at(p.spare, lane)
                if count > few and gain > 0:
                    for at in range(p.value_depth):
                        set_float32(to, at, float32_at(lines, at * block + lane) * gain)
                else:  # A NaN from the block may be due to a value that the mask excludes.
                    start, stop = int32_at(p.bounds, lane), int32_at(p.bounds, block + lane)
                    row, added = query + lane * p.query.row, mask + lane * p.mask.row + start * p.mask.column
                    keys, values = key + start * p.key.row, value + start * p.value.row
                    one(p, to, row, keys, values, added, stop - start, p.spare + 4 * block)

    return run
