"""The recurrence of a gated recurrent unit. A dense layer beforehand does the work on its inputs."""

import numpy as np

from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import F16, F32, uniform_types, without_float16
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Param, Signature

_INPUTS = "gates recurrent bias state"


def _shapes(call: Call) -> list[Extents]:
    (steps, batch, _), (_, units), operands = call.shape(), call.shape(1), Operands(call, _INPUTS)
    operands.shaped("gates", steps, batch, 3 * units)
    operands.shaped("recurrent", 3 * units, units)
    operands.shaped("bias", 3 * units)
    operands.shaped("state", batch, units)
    return [(steps, batch, units), (batch, units)]


def _run(call: Call, *inputs: Array) -> list[Array]:
    """The three parts of `gates`, `recurrent` and `bias` are for update, reset and candidate."""
    gates, recurrent, bias, state = map(without_float16, inputs)
    outputs, units = np.empty(call.output.extents, state.dtype), state.shape[1]
    switches, candidates = slice(2 * units), slice(2 * units, None)
    for step, sums in enumerate(gates):
        opening = 1 / (1 + np.exp(-sums[:, switches] - state @ recurrent[switches].T - bias[switches]))
        update, reset = opening[:, :units], opening[:, units:]
        if call["reset_after"]:
            recalled = reset * (state @ recurrent[candidates].T + bias[candidates])
        else:
            recalled = (reset * state) @ recurrent[candidates].T + bias[candidates]
        outputs[step] = state = update * state + (1 - update) * np.tanh(sums[:, candidates] + recalled)
    return [outputs, state]


SIGNATURES = (
    Signature(
        name="GRU",
        inputs=_INPUTS,
        ranks={"gates": 3, "recurrent": 2},
        attrs={"reset_after": Attr(Param.BOOL, False)},
        outputs=(2,),
        types=uniform_types({}, F32, F16),
        shapes=_shapes,
        reference=_run,
        work=lambda call: call.input().size * call.shape(1)[1],
    ),
)
