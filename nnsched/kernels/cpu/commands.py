"""Native commands for one set of shapes, which serve many runs at once, and the memory of each run."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nnsched.core.errors import Error
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT
from nnsched.graph.types import Array, Extents
from nnsched.kernels.lowering.constants import Constant
from nnsched.kernels.lowering.in_place import InPlace
from nnsched.kernels.simd.kernel import Function
from nnsched.kernels.simd.records import BUFFER_SHIFT, SCRATCH
from nnsched.memory import pages

LOOP_TIMEOUT, REGISTERS, JOURNAL = 2 << BUFFER_SHIFT, 3 << BUFFER_SHIFT, 4 << BUFFER_SHIFT
"""Buffers that every run has. The inputs' buffers follow them, then the outputs'."""
FIRST_ARGUMENT = 5

Failure = Callable[[float], Error]
"""Explains a kernel's failure, given the run's loop timeout."""


def failing(kind: type[Error], message: str) -> Failure:
    """Unlike a lambda, it can be stored."""
    return partial(_error, kind, message)


def _error(kind: type[Error], message: str, _: float) -> Error:
    return kind(message)


class Form(NamedTuple):
    shape: Extents
    dtype: np.dtype[Any]


class Kept(NamedTuple):
    """The registers of a burst's state and of its journal, and their addresses. Those arguments are None."""

    registers: Array
    addresses: Array


_FEW_FRAMES, _MANY_FRAMES = 4, 32
"""How many are kept for later runs. A chain needs one for each of its runs."""
IDLE_FRAME_BYTES = 32 << 20
_RUNS_REMEMBERED = 32
_MOST_SPARE_BYTES = 1 << 30
INLINE_CYCLES = 1_000_000
"""Some 0.3 ms. Handing less to a thread would cost the event loop nearly as much as doing it."""
_LONGEST_TIMEOUT = 2**32
"""Seconds. In nanoseconds it still fits in a word."""


class Links(NamedTuple):
    """What another process must know to put its own addresses into the code."""

    functions: tuple[Function, ...]
    script_words: Array
    """Where the scripts hold the address of one of those."""
    scripts: int
    """The register with the scripts' own address."""


@dataclass(frozen=True, eq=False)
class Code:
    """What does not depend on the shapes."""

    rows: Array
    """One for each command, as `native/scheduler.py` reads them."""
    tasks: Array
    """The address of each task's first call, and of the end of the last."""
    in_arena: Array
    in_registers: Array
    """The registers of these buffers hold offsets, from the start of the run's arena or of its registers."""
    threads: int
    has_loops: bool
    failures: Mapping[int, Failure]
    in_place: tuple[InPlace, ...]
    """The outputs that may lie on their inputs. Those that grow need a binding with room to do so."""
    arrays: tuple[Array, Array]
    """The calls and the scripts."""
    constants: Mapping[Constant, int]
    """With their registers."""
    links: Links


@dataclass(frozen=True, eq=False)
class CommandBuffer:
    code: Code
    registers: Array
    """The address of each buffer, and then the sizes that scripts read."""
    forms: Sequence[Form]
    """The shape and dtype of each input, and then of each output."""
    input_count: int
    arena_bytes: int
    scratch_bytes: int
    """For each worker, and for a caller that assists them."""
    journal_bytes: int
    """The most that a run writes to a journal, if it is given one."""
    cycles: int
    """A rough prediction, for one thread."""
    frames: "FramePool"

    @property
    def frame_bytes(self) -> int:
        return pages.ALIGNMENT + self.arena_bytes + (self.code.threads + 1) * self.scratch_bytes

    @cached_property
    def argument_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.forms)

    @cached_property
    def buffered_frame(self) -> "BufferedFrame":
        return BufferedFrame(self)


class Frame:
    """All the memory of one run, apart from its inputs and outputs."""

    def __init__(self, commands: CommandBuffer, memory: Array, touched_bytes: int = 0) -> None:
        code = commands.code
        self.memory, self.source = memory, commands.registers
        self.touched_bytes = max(touched_bytes, commands.frame_bytes)
        """How much of the memory has ever been used. The rest costs nothing."""
        self._loop_timeout = memory[:8].view(np.int64)
        self._registers = registers = commands.registers.copy()
        registers[LOOP_TIMEOUT >> BUFFER_SHIFT] = start = pages.address_of(memory)
        registers[code.in_arena] += start + pages.ALIGNMENT
        registers[code.in_registers] += pages.address_of(registers)
        registers[SCRATCH >> BUFFER_SHIFT] = start + pages.ALIGNMENT + commands.arena_bytes
        self.job_fields = (
            pages.address_of(code.rows),
            len(code.rows),
            pages.address_of(code.tasks),
            pages.address_of(registers),
            commands.scratch_bytes,
        )

    def bind(self, arguments: Sequence[Array | None], loop_timeout: float, kept: Kept | None = None) -> None:
        """`arguments` are the inputs, then the outputs."""
        self._loop_timeout[0] = int(min(loop_timeout, _LONGEST_TIMEOUT) * 1e9)
        self._registers[JOURNAL >> BUFFER_SHIFT] = 0
        for buffer, array in enumerate(arguments, FIRST_ARGUMENT):
            if array is not None:
                self._registers[buffer] = pages.address_of(array)
        if kept:
            self._registers[kept.registers] = kept.addresses


class BufferedFrame(Frame):
    """With room for the inputs and outputs too, for a run so small that binding them would count."""

    def __init__(self, commands: CommandBuffer) -> None:
        super().__init__(commands, pages.allocate(commands.frame_bytes))
        arrays = [pages.aligned_empty(*form) for form in commands.forms]
        self.bind(arrays, DEFAULT_LOOP_TIMEOUT)
        self.inputs = list(enumerate(arrays[: commands.input_count]))
        self.outputs, self.turns_to_skip = arrays[commands.input_count :], 0
        self.job_words: bytes | None = None
        """The scheduler's record of a run in this frame, which is the same every time."""


class FramePool:
    """Idle frames, which the command buffers of a step share so that a new shape does not add an arena.

    Beyond IDLE_FRAME_BYTES it keeps only what recent runs have needed more than once, or what the compiled
    shape needs. So the arena of one huge input is given back.
    """

    def __init__(self) -> None:
        self.expected_bytes = 0
        self._idle: list[Frame] = []
        self._needs = deque([0, 0], _RUNS_REMEMBERED)

    def take(self, commands: CommandBuffer) -> Frame:
        self._needs.append(size := commands.frame_bytes)
        try:
            frame = self._idle.pop()
        except IndexError:
            return Frame(commands, pages.allocate(size))
        if frame.source is commands.registers:
            return frame
        if frame.memory.nbytes >= size:
            return Frame(commands, frame.memory, frame.touched_bytes)
        # Sizes that have grown tend to grow again, and a page is dear only when it is first touched.
        return Frame(commands, pages.allocate(size + min(3 * size, _MOST_SPARE_BYTES)))

    def give_back(self, frame: Frame) -> None:
        count, size = len(self._idle), frame.touched_bytes
        if (count < _MANY_FRAMES and (count + 1) * size <= IDLE_FRAME_BYTES) or (
            count < _FEW_FRAMES and size <= 2 * max(self.expected_bytes, sorted(self._needs)[-2])
        ):
            self._idle.append(frame)
