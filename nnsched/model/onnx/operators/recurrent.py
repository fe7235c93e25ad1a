"""LSTM, GRU and RNN, one direction at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind, TensorType
from nnsched.model.onnx.errors import printable, support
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
from nnsched.ops.families.cells import FUNCTIONS, Cell
from nnsched.ops.recurrence import CellActivation

_SATURATING = 1e30
"""Added to a gate's sum, it opens the gate fully."""
_RNN_ACTIVATIONS = {
    "Tanh": CellActivation.TANH,
    "Relu": CellActivation.RELU,
    "Sigmoid": CellActivation.SIGMOID,
}


_USUAL = {
    **{name: ["Sigmoid", "Tanh", "Tanh"] for name in ("LSTM", "DynamicQuantizeLSTM")},
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_PARAMETERS = {
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (1.0, 1.0),
    "ThresholdedRelu": (1.0,),
}
"""The default alpha and beta of the activations that take them."""


class _Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0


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
    activations: list[_Activation]

    @property
    def output_types(self) -> list[TensorType]:
        """The sequence, and then the last states."""
        state = shape_of((self.x.dims[1], self.recurrent.dims[1]))
        sequence = shape_of((*self.x.dims[:2], self.recurrent.dims[1]))
        return [self.x.type.with_shape(shape) for shape in (sequence, *[state] * len(self.states))]


_Cell = Callable[[Operator, _Pass], list[Value]]


def _parts(stacked: Value, count: int) -> list[Value]:
    size = stacked.type.extents[0] // count
    return [sliced(stacked, {0: slice(at * size, (at + 1) * size)}) for at in range(count)]


def _activations(op: Operator, ways: int) -> list[_Activation]:
    """Those of all directions. Each takes the next alpha and beta only if it has a use for them."""
    usual = _USUAL[op.schema.name] * ways
    names = usual if op.is_default("activations") else op["activations"]
    require(len(names) >= len(usual), f"it needs {len(usual)} activations, not {len(names)}")
    spellings, activations = {name.lower(): name for name in FUNCTIONS}, []
    supplies = iter(op["activation_alpha"] or ()), iter(op["activation_beta"] or ())
    for given in names[: len(usual)]:
        support(given.lower() in spellings, f"{op.schema.name} with the activation {printable(given)}")
        name = spellings[given.lower()]
        activations.append(_Activation(name, *map(next, supplies, _PARAMETERS.get(name, ()))))
    return activations


def _is_unusual(op: Operator, layer: _Pass, *names: str) -> bool:
    """Whether it is beyond the operations that have kernels."""
    own = tuple(each.name for each in layer.activations)
    return own != names or op["clip"] is not None or bool(op["input_forget"])


def _general(op: Operator, layer: _Pass, cell: Cell) -> list[Value]:
    sums = layer.x.apply("FULLY_CONNECTED", layer.weights, layer.biases[0], keep_dims=True)
    parameters = sums.like([each[1:] for each in layer.activations])
    state, cell_state = (*layer.states, None)[:2]
    return op.builder.apply_many(
        "RECURRENCE",
        [sums, layer.recurrent, layer.biases[1], parameters, state, cell_state, layer.peepholes, layer.ended],
        layer.output_types,
        cell=cell,
        functions=[list(FUNCTIONS).index(each.name) for each in layer.activations],
        clip=op["clip"],
    )


def _lstm(op: Operator, layer: _Pass, round_state: bool = False) -> list[Value]:
    """ONNX orders the gates input, output, forget, cell; NNAPI input, forget, cell, output."""
    if _is_unusual(op, layer, "Sigmoid", "Tanh", "Tanh"):
        support(not round_state, f"{op.schema.name} with a clip, coupled gates or unusual activations")
        return _general(op, layer, Cell.COUPLED_LSTM if op["input_forget"] else Cell.LSTM)
    x, weights = layer.x, layer.weights
    if layer.ended:
        # One more feature shuts the input gate and opens the forget gate, so that the cell holds.
        holding = np.repeat([-1, 0, 1, 0], weights.type.extents[0] // 4)[:, None] * _SATURATING
        x, weights = joined([x, cast(layer.ended, x.kind)], 2), joined([weights, x.like(holding)], 1)
    stacks = (_parts(each, 4) for each in (weights, layer.recurrent, layer.biases[0] + layer.biases[1]))
    inputs, recurrent, biases = ([parts[at] for at in (0, 2, 3, 1)] for parts in stacks)
    peepholes = [layer.peepholes and _parts(layer.peepholes, 3)[at] for at in (0, 2, 1)]
    operands = [x, *inputs, *recurrent, *peepholes, *biases, None, None, *layer.states]
    return op.builder.apply_many(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", operands, layer.output_types, time_major=True, round_state=round_state
    )


def _gru(op: Operator, layer: _Pass) -> list[Value]:
    if _is_unusual(op, layer, "Sigmoid", "Tanh"):
        return _general(op, layer, Cell.GRU_RESET_AFTER if op["linear_before_reset"] else Cell.GRU)
    gates = layer.x.apply("FULLY_CONNECTED", layer.weights, layer.biases[0], keep_dims=True)
    operands = [gates, layer.recurrent, layer.biases[1], *layer.states]
    return op.builder.apply_many(
        "GRU", operands, layer.output_types, reset_after=bool(op["linear_before_reset"])
    )


def _rnn(op: Operator, layer: _Pass) -> list[Value]:
    name = layer.activations[0].name
    if name not in _RNN_ACTIVATIONS or _is_unusual(op, layer, name):
        return _general(op, layer, Cell.RNN)
    operands = [
        layer.x,
        layer.weights,
        layer.recurrent,
        layer.biases[0] + layer.biases[1],
        *layer.states,
    ]
    options = {"activation": _RNN_ACTIVATIONS[name], "time_major": 1}
    return op.builder.apply_many("UNIDIRECTIONAL_SEQUENCE_RNN", operands, layer.output_types, **options)


def _pass(
    op: Operator, x: Value, matrices: list[Value], way: int, ways: int, states: int, ended: Value | None
) -> _Pass:
    weights, recurrent = (picked(each, 0, way) for each in matrices)
    (rows, _), (_, units) = op.extents(weights, "W"), op.extents(recurrent, "R")
    require(op["hidden_size"] in (None, units), f"hidden_size must be {units}, as the weights have it")
    stated, peepholes, initial = op.optional(3), op.optional(7), []
    biases = _parts(picked(stated, 0, way) if stated else x.like(np.zeros(2 * rows)), 2)
    for given in map(op.optional, range(5, 5 + states)):
        zeros = filled(joined([expanded(extent(x, 1), 0), op.builder.constant([units])], 0), x.like(0))
        initial.append(picked(given, op["layout"] or 0, way) if given else zeros)
    count = len(_USUAL[op.schema.name])
    own = _activations(op, ways)[way * count : (way + 1) * count]
    return _Pass(x, weights, recurrent, biases, peepholes and picked(peepholes, 0, way), initial, ended, own)


def _recurrent(cell: _Cell, states: int) -> Converter:
    def convert(op: Operator) -> list[Value]:
        op.widen()
        return _layer(op, cell, states, op.input(), [as_floats(op.input(at)) for at in (1, 2)])

    return convert


def quantized_lstm(op: Operator, weights: Value, recurrent: Value) -> list[Value]:
    """It has LSTM's other inputs, and rounds its input and its state to 8 bits."""
    x = op.input().apply("ROUND_TO_8_BITS")
    return _layer(op, partial(_lstm, round_state=True), 2, x, [weights, recurrent])


def _layer(op: Operator, cell: _Cell, states: int, x: Value, matrices: list[Value]) -> list[Value]:
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    x, lengths = transposed(x, (1, 0, 2) if op["layout"] else (0, 1, 2)), _lengths(op)
    ended = lengths and expanded(expanded(positions(extent(x, 0)), 1).test("GREATER_EQUAL", lengths), 2)
    x = ended.select(0, x) if ended else x  # Padding may hold NaN, which a shut gate would not stop.

    def turned(sequence: Value, backward: bool) -> Value:
        if backward and lengths:
            return sequence.apply("REVERSE_SEQUENCE", lengths, seq_dim=0, batch_dim=1)
        return sliced(sequence, {0: slice(None, None, -1)}) if backward else sequence

    results = []
    for way, backward in enumerate(backwards):
        sequence, *last = cell(
            op, _pass(op, turned(x, backward), matrices, way, len(backwards), states, ended)
        )
        if ended and lengths:
            sequence = ended.select(0, sequence)
            places = joined([expanded(each, 1) for each in (lengths, positions(extent(x, 1)))], 1)
            last[0] = padded(sequence, {0: (1, 0)}).apply("GATHER_ND", places)
            last[1:] = [expanded(lengths, 1).test("EQUAL", 0).select(0, each) for each in last[1:]]
        results.append([expanded(turned(sequence, backward), 1), *(expanded(each, 0) for each in last)])
    sequence, *last = (joined(both, both[0].rank - 3) for both in zip(*results, strict=True))
    if op["layout"]:
        return [transposed(sequence, (2, 0, 1, 3)), *(transposed(each, (1, 0, 2)) for each in last)]
    return [sequence, *last]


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
