"""The float LSTM: matrix products and a cell for each step."""

import math
from typing import Any

import numpy as np

from nnsched.graph.sizes import divide_up, is_fixed, same, smaller
from nnsched.graph.types import Array, Kind
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.matrix import Matrix, Rows
from nnsched.kernels.cpu.native.dots import FLOATS
from nnsched.kernels.cpu.native.lstm import Cell, lstm_cell
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.native.rounding import Floats, Round, round_rows
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copy_bytes, copying, filling
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd.records import Address
from nnsched.ops.lstm_layer import Lstm, lstm_of
from nnsched.ops.recurrence import CellActivation

_TILE_ROWS = 8


def _accepts(site: Site) -> bool:
    layer = lstm_of(site.call)
    weights = set(range(1, len(site.call.inputs))) - {layer.output_state, layer.cell_state}
    usual = layer.activation is CellActivation.TANH and layer.forget_gate.norm is None
    return usual and site.call.input().kind is Kind.FLOAT32 and site.are_constant(sorted(weights))


def _stacked(site: Site, layer: Lstm, part: str) -> Array:
    """One part of all four gates. A coupled input gate, 1 - logistic(x), is logistic(-x)."""
    gates = layer.input_gate or layer.forget_gate, layer.forget_gate, layer.cell_gate, layer.output_gate
    positions = [getattr(gate, part) for gate in gates]
    arrays: list[Any] = [
        np.zeros(layer.units, np.float32) if at is None else site.constant(at) for at in positions
    ]
    return np.concatenate([arrays[0] if layer.input_gate else -arrays[0], *arrays[1:]])


def _matrices(assembler: Assembler, site: Site, layer: Lstm) -> tuple[Matrix, Matrix, Matrix | None]:
    """For the input, for the last output, and for the projection if there is one."""

    def matrix(name: str, weights: Any, bias: Any) -> Matrix:
        def packed() -> Array:
            return tiles.pack(FLOATS, weights[..., None], np.zeros(len(weights)) + bias)

        origins = map(site.constant, range(1, len(site.call.inputs)))
        return Matrix(assembler.constant(("lstm", name), packed, *origins), *weights.shape)

    inputs = matrix("input", _stacked(site, layer, "weights"), _stacked(site, layer, "bias"))
    recurrent = matrix("recurrent", _stacked(site, layer, "recurrent"), 0)
    if layer.projection is None:
        return inputs, recurrent, None
    bias = 0 if layer.projection_bias is None else site.constant(layer.projection_bias)
    return inputs, recurrent, matrix("projection", site.constant(layer.projection), bias)


def _rounded(assembler: Assembler, source: Rows, to: Rows, batch: int, width: int) -> Rows:
    """Brings the rows together, since their levels span them all."""
    target, origin = (View(each.address, (each.stride, 4), Storage("float32")) for each in (to, source))
    copying((batch, width), target, origin).emit(assembler)
    whole = Floats(to.address, batch * width)
    assembler.command([[round_rows(Round(to.address, 0, whole, whole, 1), "float32")]], 2 * batch * width)
    return to


def _emit(places: Places, site: Site) -> None:
    layer, assembler = lstm_of(site.call), places.assembler
    along, batch, units = layer.along, layer.along.batch, layer.units
    inputs, recurrent, projection = _matrices(assembler, site, layer)
    peepholes = assembler.numbers(_stacked(site, layer, "peephole"), "float32")

    def rows(count: int, width: int) -> Rows:
        return Rows(assembler.buffer(4 * count * width), 4 * width)

    def at_step(start: Address, step: int, width: int) -> Rows:
        if along.time_major or same(batch, 1):
            return Rows(start + 4 * step * batch * width, 4 * width)
        return Rows(start + 4 * step * width, 4 * along.steps * width)

    sequence, *final = site.operation.outputs
    if site.operation.kind == "LSTM":
        scratch, *final, sequence = site.operation.outputs
        filling(assembler, site.call.output.extents, places.view(scratch), 0).emit(assembler)
    # The inputs of all the steps go through their weights together, or else enough of them to fill a tile.
    in_groups = is_fixed(along.steps, batch) and (along.time_major or batch == 1)
    together = min(divide_up(_TILE_ROWS, batch), along.steps) if in_groups else along.steps
    from_inputs, sums, unprojected = (
        rows(together * batch, 4 * units),
        rows(batch, 4 * units),
        rows(batch, units),
    )
    state = places[final[1]] if final else rows(batch, units).address
    copy_bytes(assembler, state, places[site.source(layer.cell_state)], 4 * batch * units)

    def advance(step: int, last: Rows) -> None:
        in_group = step % together if in_groups else step
        if same(in_group, 0):
            source = at_step(places[site.source()], step, along.features)._replace(stride=4 * along.features)
            inputs.emit_times_rows(
                assembler, smaller(together, along.steps - step) * batch, source, from_inputs
            )
        addend = at_step(from_inputs.address, in_group, 4 * units)
        output = at_step(places[sequence], step, width)
        last = _rounded(assembler, last, rounded, batch, width) if rounded else last
        recurrent.emit_times_rows(assembler, batch, last, sums, addend=addend)
        hidden = unprojected if projection else output
        record = Cell(sums.address, peepholes, state, *hidden, batch, units, layer.cell_clip or math.inf)
        assembler.command([[lstm_cell(record)]], 8 * batch * units)
        if projection:
            projection.emit_times_rows(
                assembler, batch, hidden, output, limit=layer.projection_clip or math.inf
            )

    width = layer.output_size
    rounded = rows(batch, width) if layer.rounds_state else None
    advance(0, Rows(places[site.source(layer.output_state)], 4 * width))
    assembler.repeat(along.steps - 1, lambda at: advance(at + 1, at_step(places[sequence], at, width)))
    if final:
        to, last = places.view(final[0]), at_step(places[sequence], along.steps - 1, width)
        copying((batch, width), to, View(last.address, (last.stride, 4), to.storage)).emit(assembler)


RULES = dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), Rule(_emit, _accepts))
