"""The float LSTM: one product for the inputs of all steps, then a product and a cell for each step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnsched.graph.types import Array, Kind
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.matrix import Matrix, Rows
from nnsched.kernels.cpu.native.dots import FLOATS
from nnsched.kernels.cpu.native.lstm import Cell, lstm_cell
from nnsched.kernels.cpu.places import Places, Rule, Site
from nnsched.kernels.cpu.strided import View, copy_bytes, copying
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.lstm_layer import Lstm, lstm_of
from nnsched.ops.recurrence import CellActivation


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


def _multiply(
    assembler: Assembler, matrix: Matrix, count: int, source: Rows, result: Rows, **options: Any
) -> None:
    first = tiles.sections(matrix.channels)[0]

    def part(start: int, stop: int) -> list[Call]:
        end = matrix.channels if stop == len(first.channels) else stop  # The last task has the odd panel.
        return matrix.times_rows(assembler, count, source, result, channels=range(start, end), **options)

    cycles = tiles.product_cycles(count, matrix.channels, matrix.tap_steps, FLOATS, 2)
    assembler.share(len(first.channels), cycles, part, first.panel_channels)


def _emit(places: Places, site: Site) -> None:
    layer, assembler = lstm_of(site.call), places.assembler
    along, units, size = layer.along, layer.units, layer.output_size
    origins = [site.constant(at) for at in range(1, len(site.call.inputs))]

    def matrix(
        name: str, shape: tuple[int, int], weights: Callable[[], Any], bias: Callable[[], Any]
    ) -> Matrix:
        def packed() -> Array:
            return tiles.pack(FLOATS, weights()[..., None], np.zeros(shape[0]) + bias(), np.ones(shape[0]))

        return Matrix(assembler.constant(("lstm", name), packed, *origins), *shape)

    def at_step(address: int, step: int, width: int) -> Rows:
        row = 4 * width
        return (
            Rows(address + step * along.batch * row, row)
            if along.time_major
            else Rows(address + step * row, along.steps * row)
        )

    inputs = matrix(
        "input",
        (4 * units, along.features),
        lambda: _stacked(site, layer, "weights"),
        lambda: _stacked(site, layer, "bias"),
    )
    recurrent = matrix("recurrent", (4 * units, size), lambda: _stacked(site, layer, "recurrent"), lambda: 0)
    peepholes = assembler.constant(("lstm", "peepholes"), lambda: _stacked(site, layer, "peephole"), *origins)
    projection = None
    if (projecting := layer.projection) is not None:
        offset = 0 if layer.projection_bias is None else site.constant(layer.projection_bias)
        projection = matrix("projection", (size, units), lambda: site.constant(projecting), lambda: offset)

    count, row = along.steps * along.batch, 16 * units
    from_inputs, sums = assembler.buffer(count * row), Rows(assembler.buffer(along.batch * row), row)
    _multiply(
        assembler, inputs, count, Rows(places[site.source()], 4 * along.features), Rows(from_inputs, row)
    )
    sequence, *final = site.operation.outputs
    state = places[final[1]] if final else assembler.buffer(4 * along.batch * units)
    copy_bytes(assembler, state, places[site.source(layer.cell_state)], 4 * along.batch * units)
    previous, unprojected = (
        Rows(places[site.source(layer.output_state)], 4 * size),
        Rows(assembler.buffer(4 * along.batch * units), 4 * units),
    )
    for step in range(along.steps):
        _multiply(
            assembler, recurrent, along.batch, previous, sums, addend=at_step(from_inputs, step, 4 * units)
        )
        previous = at_step(places[sequence], step, size)
        hidden = unprojected if projection else previous
        record = Cell(
            sums.address, peepholes, state, *hidden, along.batch, units, layer.cell_clip or math.inf
        )
        assembler.command([[lstm_cell(record)]], 8 * along.batch * units)
        if projection:
            _multiply(
                assembler, projection, along.batch, hidden, previous, limit=layer.projection_clip or math.inf
            )
    if final:
        to = places.view(final[0])
        copying((along.batch, size), to, View(previous.address, (previous.stride, 4), to.storage)).emit(
            assembler
        )


RULES = {"UNIDIRECTIONAL_SEQUENCE_LSTM": Rule(_emit, _accepts)}
