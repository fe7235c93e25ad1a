"""The options of a run, as given and as checked."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypedDict, TypeVar

from nnsched.core.errors import BadDataError
from nnsched.core.fence import Fence
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, MAX_LOOP_TIMEOUT, Priority, seconds
from nnsched.runtime.execution import Execution
from nnsched.runtime.extras import Token
from nnsched.runtime.trace import Trace

E = TypeVar("E", bound=IntEnum)


class RunOptions(TypedDict, total=False):
    out: Any
    """Where to write the outputs, in order or by name: arrays, regions, memories or DLPack tensors."""
    after: Iterable[Fence | Execution] | None
    """The run begins when all of these have succeeded, and fails if one fails."""
    priority: Priority
    timeout: float | None
    """Seconds from the call, queueing included."""
    deadline: float | None
    """A `time.monotonic()` value."""
    fenced_timeout: float | None
    """Seconds from when all that the run waits for has succeeded."""
    loop_timeout: float | None
    """Seconds for each WHILE loop: 2 by default, and at most 15."""
    trace: Trace | None
    """Records when the run queues, waits and computes."""
    timing: bool
    """Whether to measure `Result.timing`."""


@dataclass(slots=True)
class Terms:
    out: object = None
    after: Sequence[Fence] = ()
    priority: Priority = Priority.MEDIUM
    deadline: float | None = None
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    trace: Trace | None = None
    timing: bool = False
    fenced_timeout: float = math.inf
    burst: Token | None = None
    binding: Token | None = None
    plain: bool = True
    """Whether nothing in them stands in the way of computing at once, on the caller's thread."""


_YEAR = 365 * 24 * 3600
_DEFAULTS = Terms()
_PLAIN_OPTIONS = frozenset({"priority", "timeout", "deadline"})


def terms_of(options: RunOptions) -> Terms:
    if not options:
        return _DEFAULTS
    terms = Terms()
    if "priority" in options:
        terms.priority = member(Priority, options["priority"])
    if "timeout" in options or "deadline" in options:
        terms.deadline = deadline_of(options.get("timeout"), options.get("deadline"))
    if _PLAIN_OPTIONS.issuperset(options):
        return terms
    for name in options.keys() - RunOptions.__optional_keys__:
        known = ", ".join(RunOptions.__annotations__)
        raise BadDataError(f"a run has no option {name!r}; it has: {known}. Inputs by name go in one dict")
    terms.out, terms.after = options.get("out"), _fences(options.get("after"))
    if (loop_timeout := options.get("loop_timeout")) is not None:
        terms.loop_timeout = min(seconds(loop_timeout, "loop_timeout"), MAX_LOOP_TIMEOUT)
        if terms.loop_timeout < 0:
            raise BadDataError(f"loop_timeout cannot be negative, as {loop_timeout} is")
    terms.trace = options.get("trace")
    if not isinstance(terms.trace, Trace | None):
        raise BadDataError(f"trace must be a nnsched.Trace(), not {terms.trace!r}")
    terms.timing = options.get("timing", False)
    if not isinstance(terms.timing, bool):
        raise BadDataError(f"timing must be True or False, not {terms.timing!r}")
    terms.fenced_timeout = seconds(options.get("fenced_timeout"), "fenced_timeout")
    watched = terms.trace or terms.timing or loop_timeout is not None or terms.fenced_timeout < math.inf
    terms.plain = not terms.after and terms.out is None and not watched
    return terms


def deadline_of(timeout: object, deadline: object) -> float | None:
    """The earlier of the two, as a `time.monotonic()` value."""
    now, moment = time.monotonic(), seconds(deadline, "deadline")
    if now + _YEAR < moment < time.time() + _YEAR:  # It would silently never pass.
        raise BadDataError("deadline must be a time.monotonic() value, not a time.time() one")
    earliest = min(now + seconds(timeout, "timeout"), moment)
    return earliest if earliest < math.inf else None


def member(enum: type[E], value: object) -> E:
    if isinstance(value, enum):
        return value
    if not isinstance(value, bool) and isinstance(value, int) and value in list(enum):
        return enum(value)
    choices = ", ".join(f"{enum.__name__}.{each.name}" for each in enum)
    raise BadDataError(f"{value!r} is not one of {choices}")


def _fences(after: object) -> Sequence[Fence]:
    if after is None:
        return ()
    if isinstance(after, Iterable):
        fences = [each.fence if isinstance(each, Execution) else each for each in after]
        if all(isinstance(each, Fence) for each in fences):
            return fences
    raise BadDataError("after must be a list of fences or executions, such as after=[ready]")
