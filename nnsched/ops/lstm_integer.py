"""The LSTM cell in integers: 8-bit inputs, weights and outputs around a 16-bit cell state."""

import math
from collections.abc import Sequence

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Kind
from nnsched.ops.fixed_point import ONE, divide_by_root, rescale, saturate, shift_right, sigmoid, tanh
from nnsched.ops.lstm_layer import Gate, Lstm
from nnsched.ops.numeric import I32, QI8, QS16
from nnsched.ops.recurrence import CellActivation, State
from nnsched.ops.signature import Attr, Call, Param

SCALES = {
    **{f"{gate}_gate_scale": Attr(Param.FLOAT, 0.0) for gate in ("input", "forget", "cell", "output")},
    "hidden_zero_point": Attr(Param.INT, 0),
    "hidden_scale": Attr(Param.FLOAT, 0.0),
}
"""How values inside the cell are stored: each gate's sum before it is normalised, and what is projected."""


def integer_kinds(weights: Kind) -> tuple[Kind, ...]:
    """The kind of each input."""
    return QI8, *[weights] * 8, *[QS16] * 3, *[I32] * 4, weights, I32, QI8, QS16


def check_integer(call: Call, layer: Lstm) -> None:
    require(layer.activation is CellActivation.TANH, "an integer LSTM's activation must be tanh")
    scale = call.input(layer.cell_state).scale
    exponent = round(math.log2(scale))
    require(
        -15 <= exponent <= -9 and math.isclose(scale, 2**exponent, rel_tol=1e-3),
        f"the cell state's scale must be a power of two from 2**-15 to 2**-9, not {scale:g}",
    )
    kept = all(type_.scale == scale for type_ in call.outputs if type_.kind is QS16)
    require(kept, "the cell state must keep its scale")
    for name in ["hidden_scale", *(f"{gate.name}_gate_scale" for gate in layer.gates if gate.norm)]:
        require(0 < call[name] < math.inf, f"{name} must be positive, not {call[name]}")
    require(-128 <= call["hidden_zero_point"] <= 127, "hidden_zero_point must fit in 8 signed bits")


def run_integer(call: Call, layer: Lstm, inputs: Sequence[Array | None]) -> tuple[Array, State]:
    arrays = {
        at: array.astype(np.int64) - call.input(at).zero_point
        for at, array in enumerate(inputs)
        if array is not None
    }
    input_scale, output = call.input().scale, call.input(layer.output_state)
    cell_bits = -round(math.log2(call.input(layer.cell_state).scale))

    def gate_sum(gate: Gate, x: Array, previous: Array, cell: Array) -> Array:
        """In Q3.12."""
        step = 2**-12 if gate.norm is None else call[f"{gate.name}_gate_scale"]
        bias = arrays[gate.bias] if gate.norm is None else 0
        terms = [
            (x @ arrays[gate.weights].T + bias, call.input(gate.weights).scale, input_scale),
            (previous @ arrays[gate.recurrent].T, call.input(gate.recurrent).scale, output.scale),
        ]
        if gate.peephole is not None:
            terms.append((cell * arrays[gate.peephole], call.input(gate.peephole).scale, 2**-cell_bits))
        total = np.zeros_like(cell)
        for sums, first, second in terms:
            total = saturate(total + rescale(sums, _factor(first, second, step)))
        if gate.norm is None:
            return total
        norm_scale = call.input(gate.norm).scale
        weighted = _normalised(total, max(1, int(10000 * norm_scale))) * arrays[gate.norm] + arrays[gate.bias]
        return saturate(rescale(shift_right(weighted, 10), norm_scale * 2**12))

    def project(hidden: Array) -> Array:
        if layer.projection is None:
            return hidden
        sums = (hidden - call["hidden_zero_point"]) @ arrays[layer.projection].T
        if layer.projection_bias is not None:
            sums += arrays[layer.projection_bias]
        factor = _factor(call.input(layer.projection).scale, call["hidden_scale"], output.scale)
        stored = saturate(rescale(sums, factor) + output.zero_point, 8)
        return _clipped(stored, layer.projection_clip, output.scale, 127)

    def step(x: Array, _: Array | None, state: State) -> State:
        previous, cell = state[0] - output.zero_point, state[1]
        keep = sigmoid(gate_sum(layer.forget_gate, x, previous, cell))
        admit = sigmoid(gate_sum(layer.input_gate, x, previous, cell)) if layer.input_gate else ONE - keep
        update = tanh(gate_sum(layer.cell_gate, x, previous, cell))
        cell = saturate(shift_right(keep * cell, 15) + shift_right(admit * update, 30 - cell_bits))
        cell = _clipped(cell, layer.cell_clip, call.input(layer.cell_state).scale, ONE)
        shown = sigmoid(gate_sum(layer.output_gate, x, previous, cell)) * tanh(cell, 15 - cell_bits)
        hidden = rescale(shown, _factor(2**-15, 2**-15, call["hidden_scale"])) + call["hidden_zero_point"]
        return project(saturate(hidden, 8)), cell

    state = arrays[layer.output_state] + output.zero_point, arrays[layer.cell_state]
    return layer.along.unroll(step, state, arrays)


def _factor(first: float, second: float, result: float) -> float:
    """What takes a product of two scales to a third. Android and LiteRT work it out in float32."""
    return float(np.float32(first) * np.float32(second) / np.float32(result))


def _clipped(stored: Array, clip: float, scale: float, largest: int) -> Array:
    """The bounds are on stored values, whatever their zero point, as in LiteRT."""
    limit = int(min(_factor(clip, 1, scale), largest))
    return np.clip(stored, -limit, limit) if limit else stored


def _normalised(values: Array, least_variance: int) -> Array:
    """Each row less its mean, over its standard deviation, in steps of 2**-10."""
    rows = []
    for row in values:
        mean = int(int(row.sum()) * 2**10 / len(row))
        variance = (int(row @ row) * (2**20 // len(row)) - mean * mean) >> 20
        rows.append(divide_by_root((row << 10) - mean, variance if variance > 0 else least_variance))
    return np.stack(rows)
