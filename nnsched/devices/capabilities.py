"""What a device lets the runtime do, and the options that the runtime prepares its steps with."""

from dataclasses import dataclass
from enum import Flag, auto

from nnsched.core.policy import ExecutionPreference
from nnsched.memory.blocks import Strategy


class Capability(Flag):
    """What a device lets the runtime do, after Arm NN's table."""

    NONE = 0
    EXTERNALLY_MANAGED_MEMORY = auto()
    """The runtime chooses how the tensors inside a step share memory."""
    MULTI_AXIS_PACKING = auto()
    """Tensors that are live together may lie in one allocation, at different offsets."""


DEFAULT_CAPABILITIES = Capability.NONE


@dataclass(frozen=True, slots=True)
class PrepareOptions:
    preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER
    packing: Strategy | None = None
    """How to lay out the step's own tensors. Given only to a device with EXTERNALLY_MANAGED_MEMORY."""
