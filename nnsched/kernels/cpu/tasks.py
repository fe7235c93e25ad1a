"""What one thread does at a time: kernel calls, perhaps in loops and under conditions that a run decides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnsched.graph.sizes import is_fixed
from nnsched.kernels.simd.kernel import Call


class Span(NamedTuple):
    """Like a range, but its ends may be sizes that only a run will know."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class When:
    condition: int
    steps: "Task"


@dataclass(frozen=True)
class Each:
    """The symbol `index` counts from zero."""

    index: int
    count: int
    steps: "Task"


@dataclass(frozen=True)
class Assign:
    """Gives a symbol that has a register a new value."""

    symbol: int
    value: int


Step = Call | When | Each | Assign
Task = Sequence[Step]


def when(condition: int, make: Callable[[], Task]) -> list[Step]:
    """The steps, for the runs in which the condition is not zero."""
    if is_fixed(condition):
        return list(make()) if condition else []
    return [When(condition, steps)] if (steps := make()) else []


@dataclass(frozen=True)
class Series:
    """Groups of tasks, each as far from the one before in every argument as the second is from the first."""

    first: Sequence[Task]
    second: Sequence[Task]
    groups: int


def series(groups: int, tasks: Callable[[int], Sequence[Task]]) -> Sequence[Task | Series]:
    """It takes no longer to describe many groups than two. All sizes must be fixed."""
    if groups <= 2:
        return [task for group in range(groups) for task in tasks(group)]
    return [Series(tasks(0), tasks(1), groups)]
