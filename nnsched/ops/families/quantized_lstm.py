"""NNAPI's two integer LSTM steps."""

import math

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3, L4
from nnsched.graph.types import Array, Extents
from nnsched.ops.fixed_point import multiply, rescale, saturate, shift_right, sigmoid, tanh
from nnsched.ops.lstm_integer import SCALES, check_integer, integer_kinds, run_integer
from nnsched.ops.lstm_layer import CLIPS, INPUTS, Lstm, describe, lstm_of, weight_ranks
from nnsched.ops.numeric import I32, QI8, QS8, QS16, QU8
from nnsched.ops.operands import Operands, names_in
from nnsched.ops.recurrence import forward_pass
from nnsched.ops.signature import Call, Form, Signature, Types


def _shapes(call: Call) -> list[Extents]:
    layer = lstm_of(call)
    check_integer(call, layer)
    output, cell = layer.state_shapes
    return [output, cell, output]


def _step(call: Call, *inputs: Array | None) -> list[Array]:
    _, (output, cell) = run_integer(call, lstm_of(call), inputs)
    return [output, cell, output]


_BASIC_INPUTS = (
    "input input_to_input input_to_forget input_to_cell input_to_output "
    "recurrent_to_input recurrent_to_forget recurrent_to_cell recurrent_to_output "
    "input_bias forget_bias cell_bias output_bias cell_state output_state"
)


def _basic_lstm_of(call: Call) -> Lstm:
    return describe(Operands(call, _BASIC_INPUTS), forward_pass(call))


def _check_basic(call: Call) -> None:
    data, *rest, cell, previous = (call.input(at) for at in range(len(call.inputs)))
    weights, biases = rest[:8], rest[8:]
    require(
        all((type_.scale, type_.zero_point) == (2**-7, 128) for type_ in (data, previous, call.outputs[1])),
        "the input, output_state and output must have scale 1/128 and zero point 128",
    )
    require(cell.scale == call.output.scale == 2**-11, "the cell states must have scale 1/2048")
    require(len({type_.quantization for type_ in weights}) == 1, "the weights must share one quantisation")
    product = data.scale * weights[0].scale
    require(
        all(math.isclose(bias.scale, product, rel_tol=1e-3) for bias in biases),
        f"the biases' scale must be that of input times weights, {product:g}",
    )


def _basic_step(call: Call, *inputs: Array) -> list[Array]:
    layer = _basic_lstm_of(call)
    arrays = [array.astype(np.int64) - call.input(at).zero_point for at, array in enumerate(inputs)]
    # Android joins the data input first but the weights recurrent first. Its conformance cases, and
    # LiteRT when it splits a model's one matrix into these eight, both count on that.
    data = np.hstack([arrays[0], arrays[layer.output_state]])
    admit, keep, update, show = (
        saturate(
            rescale(
                data @ np.hstack([arrays[gate.recurrent], arrays[gate.weights]]).T + arrays[gate.bias],
                call.input(gate.bias).scale * 2**12,
            )
        )
        for gate in layer.gates
    )
    added = shift_right(multiply(sigmoid(admit), tanh(update)), 4)
    cell = saturate(multiply(sigmoid(keep), arrays[layer.cell_state]) + added)  # Q4.11
    output = multiply(sigmoid(show), tanh(saturate(cell << 1)))
    return [cell, saturate(shift_right(output, 8), 8) + 128]


SIGNATURES = (
    Signature(
        name="QUANTIZED_LSTM",
        inputs=INPUTS,
        ranks={"input": 2, **weight_ranks()},
        attrs={**CLIPS, **SCALES},
        outputs=(3,),
        types=[Types(integer_kinds(QS8), (QI8, QS16, QI8), L4)],
        forms=[Form(" ".join([*names_in(INPUTS), *CLIPS, *SCALES]), L4)],
        shapes=_shapes,
        reference=_step,
        work=lambda call: lstm_of(call).work,
    ),
    Signature(
        name="QUANTIZED_16BIT_LSTM",
        inputs=_BASIC_INPUTS,
        ranks={"input": 2, **weight_ranks()},
        outputs=(2,),
        types=[Types((*[QU8] * 9, *[I32] * 4, QS16, QU8), (QS16, QU8), L3)],
        forms=[Form(_BASIC_INPUTS, L3)],
        check=_check_basic,
        shapes=lambda call: _basic_lstm_of(call).state_shapes[::-1],
        reference=_basic_step,
        work=lambda call: _basic_lstm_of(call).work,
    ),
)
