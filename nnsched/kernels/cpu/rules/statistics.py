"""Pooling, reductions and normalisation."""

import itertools
import math

from nnsched.graph.sizes import divide_up, less, same, smaller, surely
from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.native.normalize import Rows, softmax, unit_length
from nnsched.kernels.cpu.native.statistics import Pool, Reduce, Windows, pool, reduce_columns, reduce_rows
from nnsched.kernels.cpu.native.totals import Total, total
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, view_of
from nnsched.kernels.lowering.coding import coding_of
from nnsched.kernels.lowering.formulas import POOLS
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.normalization import SMALLEST_NORM
from nnsched.ops.families.pooling import pool_sweeps
from nnsched.ops.families.reduction import reduced_axes
from nnsched.ops.numeric import activation_range

NORMALIZATIONS = ("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
_REDUCTIONS = {
    "MEAN": "mean",
    "REDUCE_SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
}


def _vectors(elements: int) -> int:
    return divide_up(elements, target.current().lanes)


def _reduce(assembler: Assembler, name: str, to: View, source: View, shape: tuple[int, int, int]) -> None:
    """Along the middle axis of the shape."""
    outer, length, inner = shape

    def of_integers(start: int, stop: int) -> list[Call]:
        ends = to.address + 8 * start * inner, source.address + 8 * start * length * inner
        return [total(Total(*ends, stop - start, length, inner), name)]

    if source.storage.dtype == "int64":
        assembler.share(outer, 2 * outer * length * inner, of_integers)
        return
    kernel = reduce_rows if same(inner, 1) else reduce_columns

    def part(first: int, count: int, column: int, width: int) -> list[Call]:
        result = to.address + (first * inner + column) * to.storage.size
        terms = source.address + (first * length * inner + column) * source.storage.size
        record = Reduce(result, terms, count, length, inner, width, source.coding, to.coding)
        return [kernel(record, name, source.storage, to.storage)]

    cycles = 4 * outer * (_vectors(length) if same(inner, 1) else length * _vectors(inner))
    if not same(outer, 1):
        assembler.share(outer, cycles, lambda start, stop: part(start, stop - start, 0, inner))
    else:
        assembler.share(
            inner, cycles, lambda start, stop: part(0, 1, start, stop - start), target.current().lanes
        )


def _has_long_integers(site: Site) -> bool:
    return site.call.input().kind is site.call.output.kind is Kind.INT64 and site.operation.kind != "MEAN"


def _reduction(places: Places, site: Site) -> None:
    """One pass for each run of neighbouring axes, innermost first."""
    shape, axes = list(site.call.shape()), reduced_axes(site.call)
    runs = [
        [axis for _, axis in run]
        for _, run in itertools.groupby(enumerate(axes), lambda each: each[1] - each[0])
    ]
    source = places.view(site.source())
    for left, run in reversed(list(enumerate(runs or [[len(shape)]]))):
        start, stop = run[0], run[-1] + 1
        outer, length, inner = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
        del shape[start:stop]
        partial = TensorType(Kind.INT64 if _has_long_integers(site) else Kind.FLOAT32, (outer, inner))
        to = view_of(places.assembler.buffer(partial.nbytes), partial) if left else places.view(site.result)
        _reduce(places.assembler, _REDUCTIONS[site.operation.kind], to, source, (outer, length, inner))
        source = to


def _pooling(places: Places, site: Site) -> None:
    call, assembler, name = site.call, places.assembler, POOLS[site.operation.kind]
    (batch, height, width, channels), sweeps = call.shape(), pool_sweeps(call)
    source = places.view(site.source())
    to = places.view(site.result)._replace(coding=coding_of(call.output, activation_range(call)))
    if all(
        same(each.target, 1) and surely(less(each.before + each.source - 1, each.taps)) for each in sweeps
    ):
        _reduce(assembler, name, to, source, (batch, height * width, channels))
        return
    down, across = (Windows(each.source, each.target, each.taps, each.stride, each.before) for each in sweeps)

    def part(start: int, stop: int) -> list[Call]:
        record = Pool(
            to.address, source.address, start, stop, down, across, channels, source.coding, to.coding
        )
        return [pool(record, name, to.storage)]

    rows, taps = batch * down.outputs, smaller(down.taps, height) * smaller(across.taps, width)
    assembler.share(rows, rows * across.outputs * _vectors(channels) * (8 + 3 * taps), part)


def _normalization(places: Places, site: Site) -> None:
    call, kind = site.call, site.operation.kind
    source, to, length = places.view(site.source()), places.view(site.result), call.shape()[-1]
    spare = places.assembler.scratch(4 * length)

    def part(start: int, stop: int) -> list[Call]:
        addresses = (each.address + start * length * each.storage.size for each in (to, source))
        parameter = call.attrs.get("beta", SMALLEST_NORM)
        record = Rows(
            next(addresses), next(addresses), spare, stop - start, length, parameter, source.coding, to.coding
        )
        if kind == "L2_NORMALIZATION":
            return [unit_length(record, source.storage, to.storage)]
        return [softmax(record, kind == "LOG_SOFTMAX", source.storage, to.storage)]

    rows = math.prod(call.shape()[:-1])
    places.assembler.share(rows, rows * (60 + 20 * _vectors(length)), part)


RULES = {
    **dict.fromkeys(_REDUCTIONS, Rule(_reduction, lambda site: all_real(site) or _has_long_integers(site))),
    **dict.fromkeys(POOLS, Rule(_pooling, all_real)),
    **dict.fromkeys(NORMALIZATIONS, Rule(_normalization, all_real)),
}
