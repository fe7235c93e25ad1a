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


class Operand(NamedTuple):
    """Strides are in elements. Only a mask's columns may be other than neighbours."""

    tensor: Tensor
    batch: int
    head: int
    row: int
    column: int


class Attend(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    mask: Operand
    target: Tensor
    heads: Divisor
    group: Divisor
    """The heads that share a key head."""
    query_tiles: Divisor
    queries: int
    keys: int
    depth: int
    value_depth: int
    scale: float
    excluding: float
    """A mask of this or less replaces the score."""
    causal: int
    nan_to_zero: int


def attention(p: Any, storage: str, depth: int, value_depth: int, has_mask: bool) -> None:
    """The depths here are rounded up to DEPTH_STEP; the rest is zeros."""
    rest, tile = divide(block(), p.query_tiles)
    batch, head = divide(rest, p.heads)
    key_head, _ = divide(head, p.group)
    line, lane = divide(thread(), _LANES)
    query = at_most(tile * QUERIES + line, p.queries - 1)
    keys, values = shared(_KEYS * depth, F32), shared(_KEYS * value_depth, F32)

    def columns(padded: int) -> list[Value]:
        return [lane * QUAD + at for at in range(0, padded, DEPTH_STEP)]

    def start_of(operand: Any, head: Value, row: Value) -> Any:
        return batch * operand.batch + head * operand.head + row * operand.row

    def stage(to: Pointer, operand: Any, key: Value, size: Value, padded: int) -> None:
        row = start_of(operand, key_head, key)
        for column in columns(padded):
            count = select(key < p.keys, size - column, 0)
            to.store(line * padded + column, read(operand.tensor, storage, row + column, count))

    def share_of(staged: Pointer, at: Value, padded: int) -> list[Value]:
        return [each for column in columns(padded) for each in staged.load(at * padded + column, QUAD)]

    def mask_of(key: Value) -> Value:
        added = real(0)
        if has_mask:
            added = read_one(p.mask.tensor, storage, mask_row + at_most(key, p.keys - 1) * p.mask.column)
        return select(key < visible, added, -math.inf)

    def score(at: Value, mask: Value) -> Value:
        total = real(0)
        for a, b in zip(own, share_of(keys, at, depth), strict=True):
            total = multiply_add(a, b, total)
        return select(mask <= p.excluding, mask, across_lanes(total, _LANES, add) * p.scale + mask)

    def is_gone(mask: Value, weight: Value) -> Value:
        """Such a term is skipped, since 0 times NaN would be NaN."""
        gone: Value = weight.equals(0) & (mask <= p.excluding)
        return gone

    row, mask_row = start_of(p.query, head, query), start_of(p.mask, head, query)
    own = [each for at in columns(depth) for each in read(p.query.tensor, storage, row + at, p.depth - at)]
    visible = select(p.causal > 0, at_most(query + 1, p.keys), p.keys)
    visible_to_block = select(p.causal > 0, at_most((tile + 1) * QUERIES, p.keys), p.keys)
    highest, odds = Variable(real(-math.inf)), Variable(real(0))
    sums = [Variable(real(0)) for _ in range(value_depth // _LANES)]

    for first in loop(0, visible_to_block, _KEYS):
        stage(keys, p.key, first + line, p.depth, depth)
        stage(values, p.value, first + line, p.value_depth, value_depth)
        barrier()
        for start in loop(0, at_most(visible_to_block - first, _KEYS), _KEYS_AT_ONCE):
            masks = [mask_of(first + start + at) for at in range(_KEYS_AT_ONCE)]
            scores = [score(start + at, mask) for at, mask in enumerate(masks)]
            before, highest.value = highest.value, reduce(maximum, scores, highest.value)
            base = select(highest.value.equals(-math.inf), 0, highest.value)
            fading, *weights = (library("fast_exp", each - base) for each in (before, *scores))
            odds.value = reduce(add, weights, odds.value * fading)
            forgotten = is_gone(before, fading)
            totals = [select(forgotten, 0, each.value * fading) for each in sums]
            for at, weight in enumerate(weights):
                terms = zip(share_of(values, start + at, value_depth), totals, strict=True)
                gone = is_gone(masks[at], weight)
                totals = [select(gone, total, multiply_add(weight, value, total)) for value, total in terms]
            for variable, total in zip(sums, totals, strict=True):
                variable.value = total
        barrier()

    with when(tile * QUERIES + line < p.queries):
        row = ((batch * p.queries + query) * p.heads.value + head) * p.value_depth
        gain, kept = 1 / at_least(odds.value, 0.5), odds.value.equals(odds.value) | p.nan_to_zero.equals(0)
        for at, column in enumerate(columns(value_depth)):
            quad = [select(kept, each.value * gain, 0) for each in sums[at * QUAD : (at + 1) * QUAD]]
            write(p.target, storage, row + column, p.value_depth - column, quad)
