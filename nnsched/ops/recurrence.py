"""What recurrent layers share: their activations, and passes along a sequence in either direction."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3, L4, FeatureLevel
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import without_float16
from nnsched.ops.operands import Operands
from nnsched.ops.signature import Attr, Call, Param


class CellActivation(IntEnum):
    """NNAPI's fuse codes, and two more that only recurrent layers have."""

    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3
    TANH = 4
    SIGMOID = 6


ACTIVATIONS: Mapping[CellActivation, Callable[[Array], Array]] = {
    CellActivation.NONE: lambda values: values,
    CellActivation.RELU: lambda values: np.maximum(values, 0),
    CellActivation.RELU1: lambda values: np.clip(values, -1, 1),
    CellActivation.RELU6: lambda values: np.clip(values, 0, 6),
    CellActivation.TANH: np.tanh,
    CellActivation.SIGMOID: lambda values: 1 / (1 + np.exp(-values)),
}
BOTH_WAYS = {"time_major": Attr(Param.BOOL, False), "merge_outputs": Attr(Param.BOOL, False)}

State = tuple[Array, ...]
"""What a cell carries from step to step. The first is also the step's output."""
Step = Callable[[Array, Array | None, State], State]
"""From one step's input, auxiliary input and state to the next state."""


def cell_activation(call: Call) -> CellActivation:
    code = call.attrs.get("activation", CellActivation.TANH)
    require(code in ACTIVATIONS, f"there is no recurrent activation {code}")
    return CellActivation(code)


def widened(arrays: Sequence[Array | None]) -> dict[int, Array]:
    """The inputs that are present, by position, with float16 as float32."""
    return {at: without_float16(array) for at, array in enumerate(arrays) if array is not None}


@dataclass(frozen=True, slots=True)
class Pass:
    """One cell's way along its input. An input of rank 2 is a sequence of one step."""

    steps: int
    batch: int
    time_major: bool
    features: int
    source: int = 0
    """The position of the input that it reads."""
    aux: int | None = None
    """The position of a second input, which has weights of its own."""
    aux_features: int = 0
    backward: bool = False

    def sequence_shape(self, size: int) -> Extents:
        return (self.steps, self.batch, size) if self.time_major else (self.batch, self.steps, size)

    def unroll(self, step: Step, state: State, arrays: Mapping[int, Array]) -> tuple[Array, State]:
        """The output of every step, laid out like the input, and the last state."""
        outputs = np.empty(self.sequence_shape(state[0].shape[1]), state[0].dtype)
        inputs = arrays[self.source].reshape(self.sequence_shape(self.features))
        for time in range(self.steps)[:: -1 if self.backward else 1]:
            now = np.s_[time] if self.time_major else np.s_[:, time]
            state = step(inputs[now], None if self.aux is None else arrays[self.aux][now], state)
            outputs[now] = state[0]
        return outputs, state


def forward_pass(call: Call) -> Pass:
    time_major = call.attrs.get("time_major", True)
    require(time_major in (0, 1), f"time_major must be 0 or 1, not {time_major}")
    first, second, features = (1, *call.shape())[-3:]
    steps, batch = (first, second) if time_major else (second, first)
    require(batch > 0 and features > 0, f"the input has no batch or no features: {call.input()}")
    return Pass(steps, batch, bool(time_major), features)


def both_passes(operands: Operands, aux_weights: str) -> tuple[Pass, Pass]:
    """Both directions also read `aux_input` if its weights are present; if not, it is the backward input."""
    forward, has_aux_weights = forward_pass(operands.call), operands.find(aux_weights) is not None
    if not has_aux_weights and operands.find("aux_input") is None:
        return forward, replace(forward, backward=True)
    features = math.prod(operands.shape("aux_input")[2:])
    aux = operands.shaped("aux_input", *forward.sequence_shape(features))
    if has_aux_weights:
        forward = replace(forward, aux=aux, aux_features=features)
        return forward, replace(forward, backward=True)
    return forward, replace(forward, source=aux, features=features, backward=True)


def both_ways_shapes(call: Call, forward: Sequence[Extents], backward: Sequence[Extents]) -> list[Extents]:
    """The outputs of a bidirectional layer whose cells have states of these shapes."""
    sizes = [forward[0][1], backward[0][1]]
    sequences = [(*call.shape()[:2], size) for size in ([sum(sizes)] if call["merge_outputs"] else sizes)]
    return [*sequences, *forward, *backward] if len(call.outputs) > 2 else sequences


def both_ways_outputs(call: Call, forward: tuple[Array, State], backward: tuple[Array, State]) -> list[Array]:
    sequences = [forward[0], backward[0]]
    if call["merge_outputs"]:
        sequences = [np.concatenate(sequences, axis=2)]
    return [*sequences, *forward[1], *backward[1]][: len(call.outputs)]


def one_way_level(call: Call) -> FeatureLevel:
    """The last states can be outputs from level 4."""
    return L4 if len(call.outputs) > 1 else L3


def both_ways_level(operands: Operands, aux_weights: str) -> FeatureLevel:
    """Level 4 brought the last states as outputs, and a backward input of its own."""
    parallel = operands.find("aux_input") is not None and operands.find(aux_weights) is None
    return L4 if parallel or len(operands.call.outputs) > 2 else L3
