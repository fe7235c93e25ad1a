"""The checked description of an LSTM layer, for its definitions and for kernels."""

from dataclasses import dataclass

from nnsched.core.errors import require
from nnsched.graph.types import Extents
from nnsched.ops.operands import Operands
from nnsched.ops.recurrence import CellActivation, Pass, cell_activation, forward_pass
from nnsched.ops.signature import Attr, Call, Param

WEIGHTS = (
    "input_to_input? input_to_forget input_to_cell input_to_output "
    "recurrent_to_input? recurrent_to_forget recurrent_to_cell recurrent_to_output "
    "cell_to_input? cell_to_forget? cell_to_output? "
    "input_bias? forget_bias cell_bias output_bias projection? projection_bias?"
)
STATES = "output_state cell_state"
NORMS = "input_norm? forget_norm? cell_norm? output_norm?"
INPUTS = f"input {WEIGHTS} {STATES} {NORMS}"
CLIPS = {"cell_clip": Attr(Param.FLOAT, 0.0), "projection_clip": Attr(Param.FLOAT, 0.0)}


@dataclass(frozen=True, slots=True)
class Gate:
    """Where a gate's weights stand among the call's inputs; None for those that it lacks."""

    name: str
    weights: int  # [units, features]
    recurrent: int  # [units, output_size]
    bias: int  # [units], added after any normalisation.
    peephole: int | None  # [units]
    norm: int | None  # [units]
    aux: int | None  # [units, aux_features]


@dataclass(frozen=True, slots=True)
class Lstm:
    """One direction of a layer. Tensors are given by their positions among the call's inputs."""

    along: Pass
    units: int
    output_size: int
    input_gate: Gate | None
    """None if it is coupled to the forget gate, as one minus that."""
    forget_gate: Gate
    cell_gate: Gate
    output_gate: Gate
    projection: int | None  # [output_size, units]
    projection_bias: int | None  # [output_size]
    output_state: int
    cell_state: int
    activation: CellActivation
    cell_clip: float
    """0 turns a clip off."""
    projection_clip: float
    rounds_state: bool
    """Whether the last output is dynamically quantised, as a whole, before the recurrent weights see it."""

    @property
    def gates(self) -> tuple[Gate, ...]:
        return tuple(filter(None, (self.input_gate, self.forget_gate, self.cell_gate, self.output_gate)))

    @property
    def state_shapes(self) -> tuple[Extents, Extents]:
        return (self.along.batch, self.output_size), (self.along.batch, self.units)

    @property
    def work(self) -> int:
        depth = len(self.gates) * (self.along.features + self.along.aux_features + self.output_size)
        projected = 0 if self.projection is None else self.output_size
        return self.along.steps * self.along.batch * self.units * (depth + projected)


def lstm_of(call: Call) -> Lstm:
    """Describes a concrete call of LSTM, UNIDIRECTIONAL_SEQUENCE_LSTM or QUANTIZED_LSTM."""
    return describe(Operands(call, INPUTS), forward_pass(call))


def weight_ranks(prefix: str = "") -> dict[str, int]:
    """For the weights from which `describe` learns the layer's sizes."""
    return {f"{prefix}recurrent_to_output": 2}


def describe(operands: Operands, along: Pass) -> Lstm:
    """Checks the shape of each weight and state, and that the optional ones come in whole groups."""
    units, output_size = operands.shape("recurrent_to_output")
    require(units > 0 and output_size > 0, "the layer must have units and outputs")
    has_input_gate = operands.find("input_to_input") is not None
    has_peepholes = operands.find("cell_to_forget") is not None
    has_norms = operands.find("forget_norm") is not None

    def gate(name: str) -> Gate:
        return Gate(
            name,
            operands.shaped(f"input_to_{name}", units, along.features),
            operands.shaped(f"recurrent_to_{name}", units, output_size),
            operands.shaped(f"{name}_bias", units),
            operands.shaped_if(has_peepholes and name != "cell", f"cell_to_{name}", units),
            operands.shaped_if(has_norms, f"{name}_norm", units),
            operands.shaped_if(along.aux is not None, f"aux_to_{name}", units, along.aux_features),
        )

    if not has_input_gate:
        for name in ("recurrent_to_input", "input_bias", "cell_to_input", "input_norm", "aux_to_input"):
            operands.shaped_if(False, name)
    projection = operands.optional("projection", output_size, units)
    if projection is None:
        operands.shaped_if(False, "projection_bias")
        require(output_size == units, f"{units} units need a projection to give {output_size} outputs")
    clips = [operands.call.attrs.get(name, 0.0) for name in CLIPS]
    require(all(clip >= 0 for clip in clips), f"the clips must not be negative, but are {clips}")
    rounds_state = bool(operands.call.attrs.get("round_state"))
    require(not rounds_state or operands.call.input().kind.is_float, "only a state of floats can be rounded")
    return Lstm(
        along,
        units,
        output_size,
        gate("input") if has_input_gate else None,
        gate("forget"),
        gate("cell"),
        gate("output"),
        projection,
        operands.optional("projection_bias", output_size),
        operands.shaped("output_state", along.batch, output_size),
        operands.shaped("cell_state", along.batch, units),
        cell_activation(operands.call),
        clips[0],
        clips[1],
        rounds_state,
    )
