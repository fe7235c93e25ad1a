"""LSTM, GRU and RNN, one direction at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.onnx.quantized import as_floats
from nnsched.model.optimize.extents import shape_of
from nnsched.model.optimize.movement import (
    cast,
    expanded,
    extent,
    joined,
    padded,
    picked,
    sliced,
    transposed,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.recurrence import CellActivation

_SATURATING = 1e30
"""Added to a gate's sum, it opens the gate fully."""
_RNN_ACTIVATIONS = {
    "Tanh": CellActivation.TANH,
    "Relu": CellActivation.RELU,
    "Sigmoid": CellActivation.SIGMOID,
}


@dataclass(frozen=True, slots=True)
class _Pass:
    """One direction of a layer. Sequences are [steps, batch, features]."""

    x: Value
    weights: Value
    recurrent: Value
    biases: list[Value]
    """For the input, and for the state."""
    peepholes: Value | None
    states: list[Value]
    ended: Value | None
    """[steps, batch, 1]: whether the sequence is over by this step."""
    activations: list[str]

    @property
    def output_types(self) -> list[TensorType]:
        """The sequence, and then the last states."""
        state = shape_of((self.x.dims[1], self.recurrent.dims[1]))
        sequence = shape_of((*self.x.dims[:2], self.recurrent.dims[1]))
        return [self.x.type.with_shape(shape) for shape in (sequence, *[state] * len(self.states))]


def _parts(stacked: Value, count: int) -> list[Value]:
    size = stacked.type.extents[0] // count
    return [sliced(stacked, {0: slice(at * size, (at + 1) * size)}) for at in range(count)]


def _lstm(op: Operator, layer: _Pass) -> list[Value]:
    """ONNX orders the gates input, output, forget, cell; NNAPI input, forget, cell, output."""
    support(
        layer.activations in ([], ["Sigmoid", "Tanh", "Tanh"]), "LSTM with other than the usual activations"
    )
    x, weights = layer.x, layer.weights
    if (
        layer.ended
    ):  # One more feature shuts the input gate and opens the forget gate, so that the cell holds.
        holding = np.repeat([-1, 0, 1, 0], weights.type.extents[0] // 4)[:, None] * min(
            _SATURATING, np.finfo(x.kind.dtype).max.item() / 2
        )
        x, weights = joined([x, cast(layer.ended, x.kind)], 2), joined([weights, x.like(holding)], 1)
    stacks = (_parts(each, 4) for each in (weights, layer.recurrent, layer.biases[0] + layer.biases[1]))
    inputs, recurrent, biases = ([parts[at] for at in (0, 2, 3, 1)] for parts in stacks)
    peepholes = [layer.peepholes and _parts(layer.peepholes, 3)[at] for at in (0, 2, 1)]
    operands = [x, *inputs, *recurrent, *peepholes, *biases, None, None, *layer.states]
    return op.builder.apply_many(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, layer.output_types, time_major=True
    )


def _gru(op: Operator, layer: _Pass) -> list[Value]:
    support(layer.activations in ([], ["Sigmoid", "Tanh"]), "GRU with other than the usual activations")
    gates = layer.x.apply("FULLY_CONNECTED", layer.weights, layer.biases[0], keep_dims=True)
    operands = [gates, layer.recurrent, layer.biases[1], *layer.states]
    return op.builder.apply_many(
        "GRU", operands, layer.output_types, reset_after=bool(op["linear_before_reset"])
    )


def _rnn(op: Operator, layer: _Pass) -> list[Value]:
    name = (layer.activations or ["Tanh"])[0]
    support(name in _RNN_ACTIVATIONS, f"RNN with the activation {name!r}")
    operands = [
        layer.x,
        layer.weights,
        layer.recurrent,
        layer.biases[0] + layer.biases[1],
        *layer.states,
    ]
    options = {"activation": _RNN_ACTIVATIONS[name], "time_major": 1}
    return op.builder.apply_many("UNIDIRECTIONAL_SEQUENCE_RNN", operands, layer.output_types, **options)


def _pass(op: Operator, x: Value, way: int, ways: int, states: int, ended: Value | None) -> _Pass:
    weights, recurrent = (picked(as_floats(op.input(at)), 0, way) for at in (1, 2))
    (rows, _), (_, units) = op.extents(weights, "W"), op.extents(recurrent, "R")
    require(op["hidden_size"] in (None, units), f"hidden_size must be {units}, as the weights have it")
    stated, peepholes, initial = op.optional(3), op.optional(7), []
    biases = _parts(picked(stated, 0, way) if stated else x.like(np.zeros(2 * rows)), 2)
    for given in map(op.optional, range(5, 5 + states)):
        zeros = filled(joined([expanded(extent(x, 1), 0), op.builder.constant([units])], 0), x.like(0))
        initial.append(picked(given, op["layout"] or 0, way) if given else zeros)
    names = [] if op.is_default("activations") else [name.capitalize() for name in op["activations"]]
    own = names[way * len(names) // ways : (way + 1) * len(names) // ways]
    return _Pass(x, weights, recurrent, biases, peepholes and picked(peepholes, 0, way), initial, ended, own)


def _recurrent(cell: Callable[[Operator, _Pass], list[Value]], states: int) -> Converter:
    def convert(op: Operator) -> list[Value]:
        direction = op.choice("direction", "forward", "reverse", "bidirectional")
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        x, lengths = transposed(op.input(), (1, 0, 2) if op["layout"] else (0, 1, 2)), _lengths(op)
        ended = lengths and expanded(expanded(positions(extent(x, 0)), 1).test("GREATER_EQUAL", lengths), 2)

        def turned(sequence: Value, backward: bool) -> Value:
            if backward and lengths:
                return sequence.apply("REVERSE_SEQUENCE", lengths, seq_dim=0, batch_dim=1)
            return sliced(sequence, {0: slice(None, None, -1)}) if backward else sequence

        results = []
        for way, backward in enumerate(backwards):
            sequence, *last = cell(op, _pass(op, turned(x, backward), way, len(backwards), states, ended))
            if ended and lengths:
                sequence = ended.select(0, sequence)
                places = joined([expanded(each, 1) for each in (lengths, positions(extent(x, 1)))], 1)
                last[0] = padded(sequence, {0: (1, 0)}).apply("GATHER_ND", places)
            results.append([expanded(turned(sequence, backward), 1), *(expanded(each, 0) for each in last)])
        sequence, *last = (joined(both, both[0].rank - 3) for both in zip(*results, strict=True))
        if op["layout"]:
            return [transposed(sequence, (2, 0, 1, 3)), *(transposed(each, (1, 0, 2)) for each in last)]
        return [sequence, *last]

    return convert


def _lengths(op: Operator) -> Value | None:
    """None if every sequence is whole."""
    lengths, steps = op.optional(4), op.input().type.shape and op.input().dims[op["layout"] or 0]
    whole = not lengths or (lengths.array is not None and all(each == steps for each in lengths.array.flat))
    return None if whole or not lengths else cast(lengths, Kind.INT64)


CONVERTERS: dict[str, Converter] = {
    "LSTM": _recurrent(_lstm, 2),
    "GRU": _recurrent(_gru, 1),
    "RNN": _recurrent(_rnn, 1),
}
