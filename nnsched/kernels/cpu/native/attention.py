"""Attention, with a query in each lane. So keys and values need no packing, and softmax no shuffles."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import float32_at, load, load_scalar, set_float32, store
from nnsched.kernels.simd.functions import decay
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import (
    F32,
    Value,
    at_least,
    at_most,
    constant,
    lanes_below,
    multiply_add,
    select,
    splat,
)

_COLUMNS = 2


class Mask(NamedTuple):
    """Added to the scores. Strides are in bytes."""

    address: Address
    batch: int
    head: int
    query: int
    key: int


class Attend(NamedTuple):
    """Computes the blocks from `first` to `stop`, which are counted by batch, head and then query."""

    first: int
    stop: int
    result: Address
    query: Address
    key: Address
    value: Address
    mask: Mask
    spare: Address
    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    causal: int


def block_queries() -> int:
    return _COLUMNS * target.current().lanes


def _tile_rows() -> int:
    return target.current().registers // 4


def spare_bytes(keys: int, depth: int, value_depth: int) -> int:
    return 4 * block_queries() * (depth + max(keys, value_depth) + keys + 2 * _tile_rows())


@Kernel
def attend() -> Callable[[Attend], None]:
    """A line is a number for each query of the block."""
    lanes, rows, block = target.current().lanes, _tile_rows(), block_queries()
    line_bytes = 4 * block

    def read(line: Value) -> list[Value]:
        return [load(line + 4 * lanes * column) for column in range(_COLUMNS)]

    def write(line: Value, vectors: Any) -> None:
        for column, vector in enumerate(vectors):
            store(line + 4 * lanes * column, vector)

    def uniform(number: float) -> list[Value]:
        return [splat(constant(number, F32))] * _COLUMNS

    @staged
    def begin(matrix: Value, first: Value, count: Value, stride: Value) -> Any:
        return [uniform(0)] * rows, [matrix + at_most(first + row, count - 1) * stride for row in range(rows)]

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

    start = staged(lambda: (uniform(-math.inf), uniform(0)))
    spread = staged(lambda line, address: write(line, [splat(load_scalar(address, "float32"))] * _COLUMNS))

    @staged
    def score(tops: Any, line: Value, mask: Value, blind: Value) -> Any:
        """The first `blind` queries do not see this key."""
        hidden = [lanes_below(blind - column * lanes) for column in range(_COLUMNS)]
        scores = [select(h, -math.inf, x + y) for h, x, y in zip(hidden, read(line), read(mask), strict=True)]
        write(line, scores)
        return list(map(at_least, tops, scores))

    finite = staged(lambda tops: [select(top.equals(-math.inf), 0.0, top) for top in tops])

    @staged
    def weigh(totals: Any, tops: Any, line: Value) -> Any:
        write(line, odds := [decay(x - top) for x, top in zip(read(line), tops, strict=True)])
        return list(map(Value.__add__, totals, odds))

    invert = staged(lambda line, totals: write(line, [1 / at_least(total, 1.0) for total in totals]))

    def run(p: Attend) -> None:
        blocks, scores = (p.queries + block - 1) // block, p.spare + p.depth * line_bytes
        others = scores + (p.keys + rows) * line_bytes
        stride, value_stride = 4 * p.heads * p.depth, 4 * p.heads * p.value_depth
        for number in range(p.first, p.stop):
            batch, head, first = (
                number // blocks // p.heads,
                number // blocks % p.heads,
                number % blocks * block,
            )
            count = min(block, p.queries - first)
            keys = min(p.keys, first + count) if p.causal else p.keys
            for lane in range(block):
                query = p.query + (batch * p.queries + first + min(lane, count - 1)) * stride
                for at in range(p.depth):
                    set_float32(p.spare, at * block + lane, float32_at(query, head * p.depth + at) * p.scale)
            key = p.key + batch * p.keys * stride + 4 * head * p.depth
            multiply(scores, key, keys, stride, p.depth, 4, p.spare)

            tops, totals = start()
            mask = p.mask.address + batch * p.mask.batch + head * p.mask.head + first * p.mask.query
            for at in range(keys):
                spread(others + at * line_bytes, mask + at * p.mask.key)
            for lane in range(1, count if p.mask.query else 0):
                for at in range(keys):
                    added = float32_at(mask + lane * p.mask.query + at * p.mask.key, 0)
                    set_float32(others, at * block + lane, added)
            for at in range(keys):
                tops = score(
                    tops, scores + at * line_bytes, others + at * line_bytes, (at - first) * p.causal
                )
            tops = finite(tops)
            for at in range(keys):
                totals = weigh(totals, tops, scores + at * line_bytes)

            value = p.value + batch * p.keys * value_stride + 4 * head * p.value_depth
            multiply(others, value, p.value_depth, 4, keys, value_stride, scores)
            invert(scores, totals)
            for lane in range(count):
                to = p.result + (batch * p.queries + first + lane) * value_stride + 4 * head * p.value_depth
                for at in range(p.value_depth):
                    set_float32(to, at, float32_at(others, at * block + lane) * float32_at(scores, lane))

    return run
