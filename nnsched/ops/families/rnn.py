"""Recurrent layers without gates: the plain RNN, in one direction or both, and SVDF."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import ACTIVATION, F16, F32, uniform_types
from nnsched.ops.operands import Operands, names_in
from nnsched.ops.recurrence import (
    ACTIVATIONS,
    BOTH_WAYS,
    CellActivation,
    Pass,
    State,
    both_passes,
    both_ways_level,
    both_ways_outputs,
    both_ways_shapes,
    cell_activation,
    forward_pass,
    one_way_level,
    widened,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature

_FLOATS = uniform_types({F32: L1, F16: L3})
_INPUTS = "input weights recurrent bias state"
_BOTH_INPUTS = (
    "input fw_weights fw_recurrent fw_bias fw_state bw_weights bw_recurrent bw_bias bw_state "
    "aux_input? fw_aux_weights? bw_aux_weights?"
)
_SVDF_INPUTS = "input feature_weights time_weights bias? state"


@dataclass(frozen=True, slots=True)
class _Rnn:
    """One direction of a layer. Tensors are given by their positions among the call's inputs."""

    along: Pass
    units: int
    weights: int
    recurrent: int
    bias: int
    state: int
    aux: int | None
    activation: CellActivation

    @property
    def state_shape(self) -> Extents:
        return self.along.batch, self.units

    @property
    def work(self) -> int:
        depth = self.along.features + self.along.aux_features + self.units
        return self.along.steps * self.along.batch * self.units * depth

    def run(self, arrays: Mapping[int, Array]) -> tuple[Array, State]:
        def step(x: Array, aux: Array | None, state: State) -> State:
            total = x @ arrays[self.weights].T + state[0] @ arrays[self.recurrent].T + arrays[self.bias]
            if self.aux is not None:
                total += aux @ arrays[self.aux].T
            return (ACTIVATIONS[self.activation](total),)

        return self.along.unroll(step, (arrays[self.state],), arrays)


def _describe(operands: Operands, along: Pass) -> _Rnn:
    units = operands.shape("weights")[0]
    return _Rnn(
        along,
        units,
        operands.shaped("weights", units, along.features),
        operands.shaped("recurrent", units, units),
        operands.shaped("bias", units),
        operands.shaped("state", along.batch, units),
        operands.shaped_if(along.aux is not None, "aux_weights", units, along.aux_features),
        cell_activation(operands.call),
    )


def _rnn_of(call: Call) -> _Rnn:
    return _describe(Operands(call, _INPUTS), forward_pass(call))


def _both_rnns_of(call: Call) -> list[_Rnn]:
    passes = both_passes(Operands(call, _BOTH_INPUTS), "fw_aux_weights")
    return [
        _describe(Operands(call, _BOTH_INPUTS, prefix), along)
        for prefix, along in zip(("fw_", "bw_"), passes, strict=True)
    ]


def _sequence_shapes(call: Call) -> list[Extents]:
    layer = _rnn_of(call)
    return [layer.along.sequence_shape(layer.units), layer.state_shape][: len(call.outputs)]


def _one_way(call: Call, *inputs: Array) -> list[Array]:
    outputs, state = _rnn_of(call).run(widened(inputs))
    return [outputs, *state][: len(call.outputs)]


def _both_ways(call: Call, *inputs: Array | None) -> list[Array]:
    return both_ways_outputs(call, *(layer.run(widened(inputs)) for layer in _both_rnns_of(call)))


def _svdf_shapes(call: Call) -> list[Extents]:
    operands, along, rank = Operands(call, _SVDF_INPUTS), forward_pass(call), call["rank"]
    filters, memory = operands.shape("time_weights")
    require(filters > 0 and memory > 0, "time_weights must not be empty")
    require(rank > 0 and filters % rank == 0, f"the rank must divide the {filters} filters, but is {rank}")
    cell_activation(call)
    operands.shaped("feature_weights", filters, along.features)
    operands.optional("bias", filters // rank)
    # NNAPI documents a state of just the earlier steps; its drivers and cases add a slot for the newest.
    if operands.shape("state") != (along.batch, filters * (memory - 1)):
        operands.shaped("state", along.batch, filters * memory)
    return [operands.shape("state"), (along.batch, filters // rank)]


def _svdf(call: Call, *inputs: Array | None) -> list[Array]:
    arrays = widened(inputs)
    data, feature_weights, time_weights, state = arrays[0], arrays[1], arrays[2], arrays[4]
    filters, memory = time_weights.shape
    state = state.reshape(len(data), filters, state.shape[1] // filters)
    history = np.dstack([state[..., : memory - 1], data @ feature_weights.T])
    sums = (history * time_weights).sum(axis=2).reshape(len(data), -1, call["rank"]).sum(axis=2)
    next_state = np.zeros_like(state)
    next_state[..., : memory - 1] = history[..., 1:]
    output = ACTIVATIONS[cell_activation(call)](sums + arrays.get(3, 0))
    return [next_state.reshape(call.output.extents), output]


SIGNATURES = (
    Signature(
        name="RNN",
        inputs=_INPUTS,
        ranks={"input": 2, "weights": 2},
        attrs=ACTIVATION,
        outputs=(2,),
        types=_FLOATS,
        forms=[Form(f"{_INPUTS} activation", L1)],
        shapes=lambda call: [_rnn_of(call).state_shape] * 2,
        reference=lambda call, *inputs: _rnn_of(call).run(widened(inputs))[1] * 2,
        work=lambda call: _rnn_of(call).work,
    ),
    Signature(
        name="UNIDIRECTIONAL_SEQUENCE_RNN",
        inputs=_INPUTS,
        ranks={"input": 3, "weights": 2},
        attrs={**ACTIVATION, "time_major": Attr(Param.INT, 0)},
        outputs=(1, 2),
        types=_FLOATS,
        forms=[Form(f"{_INPUTS} activation time_major", L3)],
        level=one_way_level,
        shapes=_sequence_shapes,
        reference=_one_way,
        work=lambda call: _rnn_of(call).work,
    ),
    Signature(
        name="BIDIRECTIONAL_SEQUENCE_RNN",
        inputs=_BOTH_INPUTS,
        ranks={"input": 3, "fw_weights": 2, "bw_weights": 2},
        attrs={**ACTIVATION, **BOTH_WAYS},
        outputs=(1, 2, 3, 4),
        types=_FLOATS,
        forms=[Form(" ".join([*names_in(_BOTH_INPUTS), "activation time_major merge_outputs"]), L3)],
        level=lambda call: both_ways_level(Operands(call, _BOTH_INPUTS), "fw_aux_weights"),
        shapes=lambda call: both_ways_shapes(call, *([layer.state_shape] for layer in _both_rnns_of(call))),
        reference=_both_ways,
        work=lambda call: sum(layer.work for layer in _both_rnns_of(call)),
    ),
    Signature(
        name="SVDF",
        inputs=_SVDF_INPUTS,
        ranks={"input": 2, "time_weights": 2},
        attrs={"rank": Attr(Param.INT, 1), **ACTIVATION},
        outputs=(2,),
        types=_FLOATS,
        forms=[Form("input feature_weights time_weights bias state rank activation", L1)],
        shapes=_svdf_shapes,
        reference=_svdf,
        work=lambda call: call.shape()[0] * (call.input(1).size + call.input(2).size),
    ),
)
