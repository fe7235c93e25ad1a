"""Reductions, softmax and normalisation."""

import itertools
import math

from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.native.language import WARP, divisor
from nnsched.kernels.cuda.native.statistics import (
    REDUCE_THREADS,
    ROWS_PER_BLOCK,
    Reduce,
    Rows,
    normalize,
    reduction,
)
from nnsched.kernels.cuda.views import ABSENT, View, storage_of, tensor_of, unless_real, view_of
from nnsched.kernels.lowering.coding import UNBOUNDED
from nnsched.kernels.lowering.sites import Site
from nnsched.ops.families.normalization import SMALLEST_NORM
from nnsched.ops.families.reduction import reduced_axes

_REDUCTIONS = {
    "MEAN": "mean",
    "REDUCE_SUM": "sum",
    "REDUCE_PROD": "product",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
}
_TERMS_PER_THREAD = 4


def _power_of_two_from(number: float) -> int:
    return 1 << (math.ceil(number) - 1).bit_length()


def reduce_along(
    assembler: Assembler,
    statistic: str,
    to: View,
    source: View,
    shape: tuple[int, int, int],
    bounds: tuple[float, float] = UNBOUNDED,
) -> None:
    """Along the middle axis of the shape."""
    outer, length, inner = shape
    neighbours = min(WARP, _power_of_two_from(inner))
    slices = min(REDUCE_THREADS // neighbours, _power_of_two_from(length / _TERMS_PER_THREAD))
    tensors = tensor_of(source.address, source.type, 1), tensor_of(to.address, to.type, 1, bounds)
    threads = divisor(inner), divisor(slices), divisor(neighbours)
    record = Reduce(*tensors, outer * inner, length, *threads, REDUCE_THREADS // slices)
    variant = statistic, storage_of(source.type), storage_of(to.type)
    assembler.launch(reduction, record, outer * inner / record.results_per_block, REDUCE_THREADS, *variant)


def _reduction(assembler: Assembler, site: Site) -> None:
    """One launch for each run of neighbouring axes, innermost first."""
    shape, source = list(site.call.shape()), view_of(assembler, site.source())
    groups = itertools.groupby(enumerate(reduced_axes(site.call)), lambda each: each[1] - each[0])
    runs = [[axis for _, axis in run] for _, run in groups] or [[len(shape)]]
    for left, run in reversed(list(enumerate(runs))):
        start, stop = run[0], run[-1] + 1
        outer, length, inner = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
        del shape[start:stop]
        partial = TensorType(Kind.FLOAT32, (outer, inner))
        to = View(assembler.buffer(partial.nbytes), partial, ()) if left else view_of(assembler, site.result)
        reduce_along(assembler, _REDUCTIONS[site.operation.kind], to, source, (outer, length, inner))
        source = to


def normalize_rows(assembler: Assembler, site: Site, length: int, parameter: float) -> None:
    """Any inputs after the first are a scale and a bias."""
    call, rows = site.call, site.call.output.size // length
    target, source, *affine = (
        tensor_of(assembler[index], site.graph.tensors[index].type, length)
        for index in (site.result, *site.operation.reads)
    )
    record = Rows(source, target, rows, length, parameter, *[*affine, ABSENT, ABSENT][:2])
    variant = site.operation.kind, storage_of(call.input()), storage_of(call.output), len(affine) == 2
    assembler.launch(normalize, record, rows / ROWS_PER_BLOCK, ROWS_PER_BLOCK * WARP, *variant)


def _normalization(assembler: Assembler, site: Site) -> None:
    normalize_rows(assembler, site, site.call.shape()[-1], site.call.attrs.get("beta", SMALLEST_NORM))


RULES = {
    **dict.fromkeys(_REDUCTIONS, Rule(_reduction, unless_real)),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), Rule(_normalization, unless_real)),
}
