"""Kernels in which threads combine their terms: reductions, softmax and normalisation."""

import math
from collections.abc import Callable, Iterator
from operator import add, mul
from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.formulas import library
from nnsched.kernels.cuda.native.language import (
    WARP,
    Divisor,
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
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor, elements, encoded, read, read_one, write
from nnsched.kernels.lowering.formulas import maximum, minimum
from nnsched.kernels.simd.value import F32, Value, at_least, select

REDUCE_THREADS, ROWS_PER_BLOCK = 256, 4

_STATISTICS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (add, 0),
    "mean": (add, 0),
    "product": (mul, 1),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
"""How two terms combine, and the term that changes nothing."""


class Reduce(NamedTuple):
    """From [outer, length, inner] to [outer, inner].

    A block's threads are [groups, slices, neighbours], all powers of two. The slices share one result.
    """

    source: Tensor
    target: Tensor
    results: int
    length: int
    inner: Divisor
    slices: Divisor
    neighbours: Divisor
    results_per_block: int


def reduction(p: Any, statistic: str, source: str, target: str) -> None:
    (combine, neutral), partial = _STATISTICS[statistic], shared(REDUCE_THREADS, F32)
    rest, neighbour = divide(thread(), p.neighbours)
    group, slice_ = divide(rest, p.slices)
    result = block() * p.results_per_block + group * p.neighbours.value + neighbour
    (outer, inner), total = divide(result, p.inner), Variable(real(neutral))
    for at in loop(slice_, select(result < p.results, p.length, 0), p.slices.value):
        term = read_one(p.source, source, (outer * p.length + at) * p.inner.value + inner)
        total.value = combine(total.value, term)
    for level in loop(0, p.slices.shift):
        half = p.slices.value >> level + 1
        with when((slice_ >= half) & (slice_ < half * 2)):
            partial.store(thread(), [total.value])
        barrier()
        with when(slice_ < half):
            total.value = combine(total.value, partial.load(thread() + half * p.neighbours.value)[0])
    with when(slice_.equals(0) & (result < p.results)):
        value = total.value / p.length if statistic == "mean" else total.value
        elements(p.target, target).store(result, [encoded(p.target, target, value)])


class Rows(NamedTuple):
    source: Tensor
    target: Tensor
    rows: int
    length: int
    parameter: float
    """A softmax's beta, a layer normalisation's epsilon, or the least norm."""
    scale: Tensor
    bias: Tensor


def normalize(p: Any, kind: str, source: str, target: str, has_bias: bool) -> None:
    """A warp for each row. All but its first pass find the row in the cache."""
    warp, lane = divide(thread(), WARP)
    row = block() * ROWS_PER_BLOCK + warp
    length = select(row < p.rows, p.length, 0)

    def quads() -> Iterator[tuple[Value, list[Value]]]:
        for at in loop(lane * QUAD, length, WARP * QUAD):
            yield at, read(p.source, source, row * length + at, length - at)

    def overall(statistic: str, term: Callable[[Value], Value]) -> Value:
        combine, neutral = _STATISTICS[statistic]
        total = Variable(real(neutral))
        for at, values in quads():
            for offset, value in enumerate(values):
                total.value = combine(total.value, select(at + offset < length, term(value), neutral))
        return across_lanes(total.value, WARP, combine)

    if kind == "L2_NORMALIZATION":
        centre, gain = real(0), 1 / at_least(library("sqrt", overall("sum", lambda x: x * x)), p.parameter)
    elif kind == "LAYER_NORMALIZATION":
        centre = overall("sum", lambda x: x) / length
        gain = 1 / library(
            "sqrt", overall("sum", lambda x: (x - centre) * (x - centre)) / length + p.parameter
        )
    else:
        centre, gain = overall("max", lambda x: x), p.parameter
        odds = overall("sum", lambda x: library("exp", (x - centre) * gain))
    for at, values in quads():
        values = [(value - centre) * gain for value in values]
        if kind == "SOFTMAX":
            values = [library("exp", value) * (1 / odds) for value in values]
        elif kind == "LOG_SOFTMAX":
            values = [value - library("log", odds) for value in values]
        elif kind == "LAYER_NORMALIZATION":
            values = list(map(mul, values, read(p.scale, source, at, length - at)))
            if has_bias:
                values = list(map(add, values, read(p.bias, source, at, length - at)))
        write(p.target, target, row * length + at, length - at, values)
