"""Rounding to 8 bits, where no dense layer takes it in."""

import math

from nnsched.graph.sizes import divide_up, larger, smaller
from nnsched.kernels.cpu.native.rounding import Extremes, Floats, Round, extremes, round_rows
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call

ROUNDING_CYCLES = 12
"""For each vector."""
_PARTS = 8


def extremes_of(places: Places, index: int) -> Floats:
    """A few numbers with the same least and greatest as the tensor. The first call computes them."""
    if index not in places.extremes:
        size, assembler = places.graph.tensors[index].type.size, places.assembler
        to, length = assembler.buffer(8 * _PARTS), divide_up(size, _PARTS)

        def part(at: int) -> list[Call]:
            floats = Floats(places[index] + 4 * at * length, smaller(length, size - at * length))
            return [extremes(Extremes(to + 8 * at, floats))]

        count = divide_up(size, larger(length, 1))
        assembler.share_items(count, 2 * size // target.current().lanes, part)
        places.extremes[index] = to, 2 * count
    return Floats(*places.extremes[index])


def _emit(places: Places, site: Site) -> None:
    to, source, type_ = places[site.result], places[site.source()], site.call.input()
    whole = None if site.call["by_row"] else extremes_of(places, site.source())
    length = 1 if whole else type_.extents[-1]

    def part(start: int, stop: int) -> list[Call]:
        rows = Floats(source + 4 * start * length, stop - start if whole else length, 4 * length)
        record = Round(to + 4 * start * length, 4 * length, rows, whole or rows, 1 if whole else stop - start)
        return [round_rows(record, "float32")]

    places.assembler.share(
        type_.size if whole else math.prod(type_.extents[:-1]),
        ROUNDING_CYCLES * type_.size // target.current().lanes,
        part,
    )


RULES = {"ROUND_TO_8_BITS": Rule(_emit)}
