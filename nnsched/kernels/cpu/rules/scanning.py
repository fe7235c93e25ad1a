"""Cumulative sums."""

import math

from nnsched.graph.sizes import divide_up, less, same
from nnsched.graph.types import Kind
from nnsched.kernels.cpu.native.scanning import Scan, running_sum
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import filling
from nnsched.kernels.cpu.tasks import Task, when
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target


def _cumsum(places: Places, site: Site) -> None:
    call, assembler, shape, dtype = site.call, places.assembler, site.call.shape(), site.call.output.dtype
    axis = call["axis"] % len(shape)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    row, skipped = inner * dtype.itemsize, int(call["exclusive"])
    first, step = ((length - 1) * row, -row) if call["reverse"] else (0, row)
    if skipped:
        to = places.view(site.result)
        edge = to._replace(address=to.address + first, strides=(length * row, dtype.itemsize))
        filling(assembler, (outer, inner), edge, 0).emit(assembler)

    def part(start: int, stop: int) -> Task:
        offset = start * length * row + first
        to, source = places[site.result] + offset + skipped * step, places[site.source()] + offset
        record = Scan(to, source, stop - start, length * row, length - skipped, step, inner)
        return when(less(skipped, length), lambda: [running_sum(record, dtype.name, same(inner, 1))])

    assembler.share(outer, 4 * outer * length * divide_up(inner, target.current().lanes), part)


def _accepts(site: Site) -> bool:
    """Other reals are summed in a wider type."""
    kind = site.call.output.kind
    return not kind.is_quantized and kind is not Kind.FLOAT16


RULES = {"CUMSUM": Rule(_cumsum, _accepts)}
