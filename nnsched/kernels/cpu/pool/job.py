"""One run of a command buffer, and what it has to wait for."""

from collections.abc import Mapping, Sequence

from nnsched.core.errors import BadDataError, DeadlineError, Error
from nnsched.core.fence import Fence, trace_hints
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, Priority
from nnsched.graph.types import Array
from nnsched.kernels.cpu.commands import CommandBuffer, Frame, Kept
from nnsched.kernels.cpu.native.scheduler import LATE, MAX_LINKS, PRIORITY_SHIFT

_NO_DEADLINE = 1 << 60
_LEVELS = {priority: level for level, priority in enumerate(sorted(Priority, reverse=True))}


class Job(Fence):
    """Signals when the run has ended. `arguments` are the command buffer's inputs, then its outputs."""

    # Most jobs leave most of these as they are.
    ready: Fence | None = None
    """Signals when all that the job was to wait for has."""
    is_gated = False
    """Whether it is held in a slot until Python releases it."""
    admitted_as: Priority | None = None
    slot: int | None = None
    frame: Frame
    stopped_by: Error | None = None
    started: float | None = None
    kept: Kept | None = None

    def __init__(
        self,
        commands: CommandBuffer,
        arguments: Sequence[Array | None],
        priority: Priority = Priority.MEDIUM,
        deadline: float | None = None,
        loop_timeout: float = DEFAULT_LOOP_TIMEOUT,
    ) -> None:
        super().__init__()
        self.commands, self.arguments, self.priority = commands, arguments, priority
        self.deadline, self.loop_timeout = deadline, loop_timeout
        self.deadline_ns = 0 if deadline is None else int(min(max(deadline * 1e9, 1), _NO_DEADLINE // 2))
        self.arrival = 0

    @property
    def rank(self) -> int:
        """The lowest goes first: by priority, then by deadline, and without one by arrival."""
        level = _LEVELS[self.priority]
        return level << PRIORITY_SHIFT | (self.deadline_ns or _NO_DEADLINE + self.arrival)

    def failure(self, status: int) -> Error | None:
        if status == LATE:
            return DeadlineError("the run missed its deadline")
        return self.commands.code.failures.get(status, _overflow)(self.loop_timeout) if status else None


def _overflow(_: float) -> Error:
    return BadDataError("the shapes lead to sizes that do not fit in 64 bits")


def traced_back(fences: Sequence[Fence], slotted: Mapping[int, Job]) -> tuple[list[int], list[Fence]]:
    """The slots of the jobs that these fences follow, and the fences that do not follow such jobs alone."""
    slots: set[int] = set()
    others = []
    for fence in fences:
        jobs = trace_hints(
            fence,
            lambda each: isinstance(each, Job) and each.slot is not None and slotted.get(each.slot) is each,
        )
        if jobs is not None and len(more := slots | {job.slot for job in jobs}) <= MAX_LINKS:
            slots = more
        else:
            others.append(fence)
    return list(slots), others
