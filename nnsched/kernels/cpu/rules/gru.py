"""The float GRU: a matrix product or two and a unit for each step."""

from typing import Any

from nnsched.graph.types import Kind
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.matrix import Matrix, Rows
from nnsched.kernels.cpu.native.dots import FLOATS
from nnsched.kernels.cpu.native.gru import Unit, gru_unit
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import copy_bytes
from nnsched.kernels.lowering.sites import Site


def _accepts(site: Site) -> bool:
    return site.call.input().kind is Kind.FLOAT32 and site.are_constant([1, 2])


def _emit(places: Places, site: Site) -> None:
    (steps, batch, units), assembler = site.call.output.extents, places.assembler
    weights: Any = site.constant(1)
    bias: Any = site.constant(2)
    size = 4 * batch * units
    recalled, state = assembler.buffer(3 * size), places[site.operation.outputs[1]]

    def recall(source: int, first: int, stop: int) -> None:
        """These of the three parts."""
        own = slice(first * units, stop * units)
        packed = assembler.constant(
            ("gru", first, stop), lambda: tiles.pack(FLOATS, weights[own, :, None], bias[own]), weights, bias
        )
        ends = Rows(source, 4 * units), Rows(recalled + 4 * own.start, 12 * units)
        Matrix(packed, own.stop - own.start, units).emit_times_rows(assembler, batch, *ends)

    def advance(step: int) -> None:
        to, gates = places[site.result] + step * size, places[site.source()] + 3 * step * size
        unit = Unit(to, gates, recalled, state, batch, units)
        if site.call["reset_after"]:
            recall(state, 0, 3)
            assembler.command([[gru_unit(unit, "both")]], 2 * size)
        else:
            recall(state, 0, 2)
            assembler.command([[gru_unit(unit, "reset")]], size)
            recall(to, 2, 3)
            assembler.command([[gru_unit(unit, "update")]], size)
        copy_bytes(assembler, state, to, size)

    copy_bytes(assembler, state, places[site.source(3)], size)
    assembler.repeat(steps, advance)


RULES = {"GRU": Rule(_emit, _accepts)}
