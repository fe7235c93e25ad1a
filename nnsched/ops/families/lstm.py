"""Long short-term memory: one step, or a whole sequence in one direction or both."""

from collections.abc import Mapping

import numpy as np

from nnsched.core.levels import L1, L3
from nnsched.graph.types import Array, Extents
from nnsched.ops.families.conversion import rounded_to_8_bits
from nnsched.ops.lstm_integer import SCALES, check_integer, integer_kinds, run_integer
from nnsched.ops.lstm_layer import (
    CLIPS,
    INPUTS,
    NORMS,
    STATES,
    WEIGHTS,
    Gate,
    Lstm,
    describe,
    lstm_of,
    weight_ranks,
)
from nnsched.ops.numeric import F16, F32, QI8, QS8, QS16, uniform_types
from nnsched.ops.operands import Operands
from nnsched.ops.recurrence import (
    ACTIVATIONS,
    BOTH_WAYS,
    CellActivation,
    State,
    both_passes,
    both_ways_level,
    both_ways_outputs,
    both_ways_shapes,
    one_way_level,
    widened,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types

NORM_EPSILON = 1e-8

_OPTIONS = {"activation": Attr(Param.INT, CellActivation.TANH), **CLIPS}
_FLOATS = uniform_types({F32: L1, F16: L3})


def _run(layer: Lstm, arrays: Mapping[int, Array]) -> tuple[Array, State]:
    activate, sigmoid = ACTIVATIONS[layer.activation], ACTIVATIONS[CellActivation.SIGMOID]

    def step(x: Array, aux: Array | None, state: State) -> State:
        previous, cell = state
        previous = rounded_to_8_bits(previous) if layer.rounds_state else previous

        def gate_sum(gate: Gate, cell: Array) -> Array:
            total = x @ arrays[gate.weights].T + previous @ arrays[gate.recurrent].T
            if gate.aux is not None:
                total += aux @ arrays[gate.aux].T
            if gate.peephole is not None:
                total += cell * arrays[gate.peephole]
            if gate.norm is not None:
                deviation = np.sqrt(total.var(axis=1, keepdims=True) + NORM_EPSILON)
                total = (total - total.mean(axis=1, keepdims=True)) / deviation * arrays[gate.norm]
            return np.asarray(total + arrays[gate.bias])

        keep = sigmoid(gate_sum(layer.forget_gate, cell))
        admit = sigmoid(gate_sum(layer.input_gate, cell)) if layer.input_gate else 1 - keep
        cell = _clipped(keep * cell + admit * activate(gate_sum(layer.cell_gate, cell)), layer.cell_clip)
        output = sigmoid(gate_sum(layer.output_gate, cell)) * activate(cell)
        if layer.projection is not None:
            bias = 0 if layer.projection_bias is None else arrays[layer.projection_bias]
            output = _clipped(output @ arrays[layer.projection].T + bias, layer.projection_clip)
        return output, cell

    return layer.along.unroll(step, (arrays[layer.output_state], arrays[layer.cell_state]), arrays)


def _clipped(values: Array, clip: float) -> Array:
    return np.clip(values, -clip, clip) if clip else values


def _step_shapes(call: Call) -> list[Extents]:
    layer = lstm_of(call)
    output, cell = layer.state_shapes
    return [(layer.along.batch, len(layer.gates) * layer.units), output, cell, output]


def _one_step(call: Call, *inputs: Array | None) -> list[Array]:
    """The first output is scratch space, whose contents NNAPI leaves open."""
    _, (output, cell) = _run(lstm_of(call), widened(inputs))
    return [np.zeros(call.output.extents, call.output.dtype), output, cell, output]


def _sequence_shapes(call: Call) -> list[Extents]:
    layer = lstm_of(call)
    if call.input().kind.is_quantized:
        check_integer(call, layer)
    return [layer.along.sequence_shape(layer.output_size), *layer.state_shapes][: len(call.outputs)]


def _one_way(call: Call, *inputs: Array | None) -> list[Array]:
    layer, integer = lstm_of(call), call.input().kind.is_quantized
    outputs, state = run_integer(call, layer, inputs) if integer else _run(layer, widened(inputs))
    return [outputs, *state][: len(call.outputs)]


def _each_way(names: str) -> str:
    return " ".join(prefix + name for prefix in ("fw_", "bw_") for name in names.split())


_AUX_WEIGHTS = "aux_to_input? aux_to_forget? aux_to_cell? aux_to_output?"
_BEFORE_NORMS = f"input {_each_way(WEIGHTS)} {_each_way(STATES)} aux_input? {_each_way(_AUX_WEIGHTS)}"
_BOTH_INPUTS = f"{_BEFORE_NORMS} {_each_way(NORMS)}"


def _both_lstms_of(call: Call) -> tuple[Lstm, Lstm]:
    forward, backward = both_passes(Operands(call, _BOTH_INPUTS), "fw_aux_to_forget")
    return (
        describe(Operands(call, _BOTH_INPUTS, "fw_"), forward),
        describe(Operands(call, _BOTH_INPUTS, "bw_"), backward),
    )


def _both_ways(call: Call, *inputs: Array | None) -> list[Array]:
    arrays = widened(inputs)
    return both_ways_outputs(call, *(_run(layer, arrays) for layer in _both_lstms_of(call)))


def _form(before: str, options: str, after: str) -> str:
    return f"{before} activation cell_clip projection_clip {options} {after}".replace("?", "")


SIGNATURES = (
    Signature(
        name="LSTM",
        inputs=INPUTS,
        ranks={"input": 2, **weight_ranks()},
        attrs=_OPTIONS,
        outputs=(4,),
        types=_FLOATS,
        forms=[
            Form(_form(f"input {WEIGHTS} {STATES}", "", norms), level)
            for norms, level in (("", L1), (NORMS, L3))
        ],
        shapes=_step_shapes,
        reference=_one_step,
        work=lambda call: lstm_of(call).work,
    ),
    Signature(
        name="UNIDIRECTIONAL_SEQUENCE_LSTM",
        inputs=INPUTS,
        ranks={"input": 3, **weight_ranks()},
        attrs={
            **_OPTIONS,
            "time_major": Attr(Param.BOOL, False),
            "round_state": Attr(Param.BOOL, False),
            **SCALES,
        },
        outputs=(1, 3),
        types=[*_FLOATS, *(Types(integer_kinds(weights), (QI8, QI8, QS16), None) for weights in (QI8, QS8))],
        forms=[Form(_form(f"input {WEIGHTS} {STATES}", "time_major", NORMS), L3)],
        level=one_way_level,
        shapes=_sequence_shapes,
        reference=_one_way,
        work=lambda call: lstm_of(call).work,
    ),
    Signature(
        name="BIDIRECTIONAL_SEQUENCE_LSTM",
        inputs=_BOTH_INPUTS,
        ranks={"input": 3, **weight_ranks("fw_"), **weight_ranks("bw_")},
        attrs={**_OPTIONS, **BOTH_WAYS},
        outputs=(1, 2, 5, 6),
        types=_FLOATS,
        forms=[Form(_form(_BEFORE_NORMS, "merge_outputs time_major", _each_way(NORMS)), L3)],
        level=lambda call: both_ways_level(Operands(call, _BOTH_INPUTS), "fw_aux_to_forget"),
        shapes=lambda call: both_ways_shapes(call, *(layer.state_shapes for layer in _both_lstms_of(call))),
        reference=_both_ways,
        work=lambda call: sum(layer.work for layer in _both_lstms_of(call)),
    ),
)
