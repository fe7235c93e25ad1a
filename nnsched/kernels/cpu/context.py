"""What all the command buffers of one step share."""

import threading
from dataclasses import dataclass, field

from nnsched.kernels.cpu.commands import Frame
from nnsched.kernels.lowering.constants import Constants
from nnsched.memory.blocks import Strategy


@dataclass(frozen=True)
class Context:
    threads: int
    packing: Strategy
    expects_other_shapes: bool = False
    """Whether to compile, with each kernel, those that would take its place for another shape."""
    constants: Constants = field(default_factory=Constants)
    spare_frames: list[Frame] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while specialising, which changes the constants."""
