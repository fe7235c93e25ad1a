"""The recurrence of any of ONNX's cells, with any activations. A dense layer does the work on its inputs."""

import math
from collections.abc import Callable, Mapping
from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import vector
from nnsched.ops.numeric import BOOL, F32, F64
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Param, Signature, Types

Cell = IntEnum("Cell", "RNN GRU GRU_RESET_AFTER LSTM COUPLED_LSTM")
"""The last forgets just as much as it takes in."""

FUNCTIONS: Mapping[str, Callable[[Array, float, float], Array]] = {
    "Relu": lambda x, alpha, beta: np.maximum(x, 0),
    "Tanh": lambda x, alpha, beta: np.tanh(x),
    "Sigmoid": lambda x, alpha, beta: 1 / (1 + np.exp(-x)),
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "LeakyRelu": lambda x, alpha, beta: np.where(x < 0, alpha * x, x),
    "ThresholdedRelu": lambda x, alpha, beta: np.where(x > alpha, x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "Elu": lambda x, alpha, beta: np.where(x < 0, alpha * np.expm1(x), x),
    "Softsign": lambda x, alpha, beta: x / (1 + np.abs(x)),
    "Softplus": lambda x, alpha, beta: np.logaddexp(x, 0),
}
"""The attribute `functions` holds positions in this table, and `parameters` an alpha and a beta for each."""

_INPUTS = "sums recurrent bias parameters state cell_state? peepholes? ended?"


def _shapes(call: Call) -> list[Extents]:
    require(call["cell"] in set(Cell), f"there is no cell numbered {call['cell']}")
    require(call["clip"] > 0, f"clip must be positive, not {call['clip']}")
    is_lstm = call["cell"] >= Cell.LSTM
    gates, functions = (4, 3) if is_lstm else (1, 1) if call["cell"] == Cell.RNN else (3, 2)
    known = all(each in range(len(FUNCTIONS)) for each in vector(call, "functions", functions))
    require(known, "there is no such activation")
    (steps, batch, _), (_, units), operands = call.shape(), call.shape(1), Operands(call, _INPUTS)
    operands.shaped("sums", steps, batch, gates * units)
    operands.shaped("recurrent", gates * units, units)
    operands.shaped("bias", gates * units)
    operands.shaped("parameters", functions, 2)
    operands.shaped("state", batch, units)
    operands.shaped_if(is_lstm, "cell_state", batch, units)
    operands.optional("peepholes", 3 * units)
    operands.optional("ended", steps, batch, 1)
    return [(steps, batch, units), *[(batch, units)] * (1 + is_lstm)]


def _run(
    call: Call,
    sums: Array,
    recurrent: Array,
    bias: Array,
    parameters: Array,
    state: Array,
    cell_state: Array | None,
    peepholes: Array | None,
    ended: Array | None,
) -> list[Array]:
    """The gates are in ONNX's order: update, reset and candidate, or input, output, forget and candidate."""
    units, functions = state.shape[1], list(FUNCTIONS.values())

    def activated(which: int, x: Array, clip: float = call["clip"]) -> Array:
        return functions[int(call["functions"][which])](np.clip(x, -clip, clip), *parameters[which])

    def gru(given: Array, recalled: Array, state: Array) -> list[Array]:
        update, reset = np.split(activated(0, (given + recalled)[:, : 2 * units]), 2, 1)
        if call["cell"] == Cell.GRU_RESET_AFTER:
            recalled = reset * recalled[:, 2 * units :]
        else:
            recalled = (reset * state) @ recurrent[2 * units :].T + bias[2 * units :]
        return [update * state + (1 - update) * activated(1, given[:, 2 * units :] + recalled)]

    def lstm(total: Array, cell: Array) -> list[Array]:
        def gate(at: int, cell: Array) -> Array:
            own = slice(at * units, (at + 1) * units)
            return activated(0, total[:, own] + (0 if peepholes is None else peepholes[own] * cell))

        taken = gate(0, cell)
        kept = 1 - taken if call["cell"] == Cell.COUPLED_LSTM else gate(2, cell)
        cell = kept * cell + taken * activated(1, total[:, 3 * units :])
        return [gate(1, cell) * activated(2, cell, math.inf), cell]

    outputs = np.empty(call.output.extents, sums.dtype)
    states = [state] if cell_state is None else [state, cell_state]
    for step, given in enumerate(sums):
        recalled = states[0] @ recurrent.T + bias
        if call["cell"] == Cell.RNN:
            new = [activated(0, given + recalled)]
        else:
            new = gru(given, recalled, *states) if cell_state is None else lstm(given + recalled, states[1])
        states = (
            new if ended is None else [np.where(ended[step], *pair) for pair in zip(states, new, strict=True)]
        )
        outputs[step] = states[0]
    return [outputs, *states]


SIGNATURES = (
    Signature(
        name="RECURRENCE",
        inputs=_INPUTS,
        ranks={"sums": 3, "recurrent": 2},
        attrs={"cell": Attr(Param.INT), "functions": Attr(Param.INTS), "clip": Attr(Param.FLOAT, math.inf)},
        outputs=(2, 3),
        types=[Types((*[kind] * 7, BOOL), (kind,), None) for kind in (F32, F64)],
        shapes=_shapes,
        reference=_run,
        work=lambda call: call.input().size * call.shape(1)[1],
    ),
)
