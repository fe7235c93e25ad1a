"""A graph with fixed shapes, as native commands. One command buffer serves any number of runs at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnsched.core.errors import Error
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT
from nnsched.graph.types import Array, Extents, TensorType
from nnsched.kernels.simd.records import BUFFER_SHIFT, SCRATCH
from nnsched.memory import pages

LOOP_TIMEOUT = 2 << BUFFER_SHIFT
"""The buffer that holds a run's loop timeout. The inputs' buffers follow it, then the outputs'."""
FIRST_ARGUMENT = 3

Failure = Callable[[float], Error]
"""Explains a kernel's failure, given the run's loop timeout."""

_FEW_FRAMES, _MANY_FRAMES, _SPARE_BYTES = 4, 32, 64 << 20
"""How many are kept for later runs. A chain needs one for each of its runs."""
SMALL_FRAME_BYTES = 256 << 10
INLINE_CYCLES = 700_000
"""Some 0.2 to 0.4 ms. Handing less work to a thread would cost the event loop nearly as much as doing it."""


@dataclass(frozen=True, eq=False)
class CommandBuffer:
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    rows: Array
    """One for each command, as `native/scheduler.py` reads them."""
    tasks: Array
    """The address of each task's first call, and of the end of the last."""
    bases: Array
    """For each buffer: its address, or for those in `placed`, its offset in its bin."""
    placed: tuple[Array, ...]
    """The buffers in each bin. A run has bins of its own: its arena."""
    bin_bytes: tuple[int, ...]
    scratch_bytes: int
    """For each thread."""
    threads: int
    cycles: float
    """A rough prediction, for one thread."""
    has_loops: bool
    failures: Mapping[int, Failure]
    owned: tuple[object, ...]
    """What the addresses point into."""
    spare_frames: list["Frame"]
    """Large command buffers of one step share this list, so that each new shape does not add an arena."""

    @property
    def arena_bytes(self) -> int:
        return sum(self.bin_bytes)

    @property
    def run_bytes(self) -> int:
        return self.arena_bytes + self.threads * self.scratch_bytes

    @property
    def own_bytes(self) -> int:
        """Roughly what is freed with it."""
        buffered = self.run_bytes + sum(type_.nbytes for type_ in (*self.inputs, *self.outputs))
        frames = (self.run_bytes < SMALL_FRAME_BYTES) * self.run_bytes + (
            self.cycles <= INLINE_CYCLES
        ) * buffered
        return int(self.tasks[-1] - self.tasks[0]) + frames

    @cached_property
    def forms(self) -> list[tuple[Extents, np.dtype[Any]]]:
        """The shape and dtype of each input, and then of each output."""
        return [(type_.extents, type_.dtype) for type_ in (*self.inputs, *self.outputs)]

    @cached_property
    def buffered_frame(self) -> "BufferedFrame":
        return BufferedFrame(self)

    def take_frame(self) -> "Frame":
        try:
            frame = self.spare_frames.pop()
        except IndexError:
            return Frame(self)
        return frame if frame.rows is self.rows else Frame(self, frame.memory)

    def give_back(self, frame: "Frame") -> None:
        count = len(self.spare_frames)
        if count < _FEW_FRAMES or (count < _MANY_FRAMES and count * frame.memory.nbytes < _SPARE_BYTES):
            self.spare_frames.append(frame)


class Frame:
    """All the memory of one run, apart from its inputs and outputs."""

    def __init__(self, commands: CommandBuffer, spare: Array | None = None) -> None:
        size = pages.ALIGNMENT + commands.run_bytes
        self.memory = spare if spare is not None and spare.nbytes >= size else pages.allocate(size)
        self.rows = commands.rows
        self._loop_timeout = self.memory[:8].view(np.int64)
        self._bases = commands.bases.copy()
        self._bases[LOOP_TIMEOUT >> BUFFER_SHIFT] = start = pages.address_of(self.memory)
        start += pages.ALIGNMENT
        for buffers, size in zip(commands.placed, commands.bin_bytes, strict=True):
            self._bases[buffers] += start
            start += size
        self._bases[SCRATCH >> BUFFER_SHIFT] = start
        self.job_fields = (
            pages.address_of(commands.rows),
            len(commands.rows),
            pages.address_of(commands.tasks),
            pages.address_of(self._bases),
            commands.scratch_bytes,
        )

    def bind(self, arguments: Sequence[Array], loop_timeout: float) -> None:
        """`arguments` are the inputs, then the outputs."""
        self._loop_timeout[0] = int(loop_timeout * 1e9)
        for buffer, array in enumerate(arguments, FIRST_ARGUMENT):
            self._bases[buffer] = pages.address_of(array)


class BufferedFrame(Frame):
    """With room for the inputs and outputs too, for a run so small that binding them would count."""

    def __init__(self, commands: CommandBuffer) -> None:
        super().__init__(commands)
        inputs, self.outputs = (
            [pages.allocate(type_.nbytes).view(type_.dtype).reshape(type_.extents) for type_ in types]
            for types in (commands.inputs, commands.outputs)
        )
        self.bind([*inputs, *self.outputs], DEFAULT_LOOP_TIMEOUT)
        self.inputs, self.turns_to_skip = list(enumerate(inputs)), 0
        self.job_words: bytes | None = None
        """The scheduler's record of a run in this frame, which is the same every time."""
