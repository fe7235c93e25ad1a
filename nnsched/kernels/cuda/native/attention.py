"""Attention in one pass over the keys, with a running softmax, so that the scores never reach memory."""

import math
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.formulas import library
from nnsched.kernels.cuda.native.language import (
    Divisor,
    Pointer,
    Variable,
    across_lanes,
    barrier,
    block,
    divide,
    loop,
    real,
    shared,
    thread,
    when,
)
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor, read, read_one, write
from nnsched.kernels.lowering.formulas import maximum
from nnsched.kernels.simd.value import F32, Value, at_least, at_most, multiply_add, select

QUERIES, _LANES = 32, 4
"""A block's queries, and the neighbouring lanes that share the depth of each."""
THREADS, DEPTH_STEP = QUERIES * _LANES, QUAD * _LANES
MAX_DEPTH = 128
_KEYS, _KEYS_AT_ONCE = 32, 8


class Mask(NamedTuple):
    tensor: Tensor
    batch: int = 0
    head: int = 0
    query: int = 0
    key: int = 0


class Attend(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    target: Tensor
    mask: Mask
    heads: Divisor
    query_tiles: Divisor
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    causal: int


def attention(p: Any, storage: str, depth: int, value_depth: int, has_mask: bool) -> None:
    """The depths here are rounded up to DEPTH_STEP; the rest is zeros."""
    rest, tile = divide(block(), p.query_tiles)
    batch, head = divide(rest, p.heads)
    line, lane = divide(thread(), _LANES)
    query = at_most(tile * QUERIES + line, p.queries - 1)
    keys, values = shared(_KEYS * depth, F32), shared(_KEYS * value_depth, F32)

    def columns(padded: int) -> list[Value]:
        return [lane * QUAD + at for at in range(0, padded, DEPTH_STEP)]

    def start_of(position: Value, positions: Value, size: Value) -> Any:
        return ((batch * positions + position) * p.heads.value + head) * size

    def stage(to: Pointer, tensor: Any, key: Value, size: Value, padded: int) -> None:
        for column in columns(padded):
            count = select(key < p.keys, size - column, 0)
            to.store(
                line * padded + column, read(tensor, storage, start_of(key, p.keys, size) + column, count)
            )

    def share_of(staged: Pointer, at: Value, padded: int) -> list[Value]:
        return [each for column in columns(padded) for each in staged.load(at * padded + column, QUAD)]

    def score(first: Value, at: Value) -> Value:
        key, total = first + at, real(0)
        for a, b in zip(own, share_of(keys, at, depth), strict=True):
            total = multiply_add(a, b, total)
        total = across_lanes(total, _LANES, add) * p.scale
        if has_mask:
            total += read_one(p.mask.tensor, storage, mask_row + at_most(key, p.keys - 1) * p.mask.key)
        return select(key < visible, total, -math.inf)

    row = start_of(query, p.queries, p.depth)
    own = [each for at in columns(depth) for each in read(p.query, storage, row + at, p.depth - at)]
    mask_row = batch * p.mask.batch + head * p.mask.head + query * p.mask.query
    visible = select(p.causal > 0, at_most(query + 1, p.keys), p.keys)
    visible_to_block = select(p.causal > 0, at_most((tile + 1) * QUERIES, p.keys), p.keys)
    highest, odds = Variable(real(-math.inf)), Variable(real(0))
    sums = [Variable(real(0)) for _ in range(value_depth // _LANES)]

    for first in loop(0, visible_to_block, _KEYS):
        stage(keys, p.key, first + line, p.depth, depth)
        stage(values, p.value, first + line, p.value_depth, value_depth)
        barrier()
        for start in loop(0, at_most(visible_to_block - first, _KEYS), _KEYS_AT_ONCE):
            scores = [score(first, start + at) for at in range(_KEYS_AT_ONCE)]
            before, highest.value = highest.value, reduce(maximum, scores, highest.value)
            base = select(highest.value.equals(-math.inf), 0, highest.value)
            fading, *weights = (library("fast_exp", each - base) for each in (before, *scores))
            odds.value = reduce(add, weights, odds.value * fading)
            totals = [each.value * fading for each in sums]
            for at, weight in enumerate(weights):
                terms = zip(share_of(values, start + at, value_depth), totals, strict=True)
                totals = [multiply_add(weight, value, total) for value, total in terms]
            for variable, total in zip(sums, totals, strict=True):
                variable.value = total
        barrier()

    with when(tile * QUERIES + line < p.queries):
        row, gain = start_of(query, p.queries, p.value_depth), 1 / at_least(odds.value, 0.5)
        for at, column in enumerate(columns(value_depth)):
            quad = [each.value * gain for each in sums[at * QUAD : (at + 1) * QUAD]]
            write(p.target, storage, row + column, p.value_depth - column, quad)
