"""What a caller can ask of the scheduler."""

import math
import numbers
from enum import IntEnum

from nnsched.core.errors import BadDataError

DEFAULT_LOOP_TIMEOUT = 2.0
MAX_LOOP_TIMEOUT = 15.0
_REAL = (float, int, numbers.Real)
"""`numbers.Real` alone would do, but `isinstance` finds the other two much sooner."""


class Priority(IntEnum):
    LOW = 90
    MEDIUM = 100
    HIGH = 110


class ExecutionPreference(IntEnum):
    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2


def seconds(value: object, name: str) -> float:
    """None stands for no limit."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, _REAL) or math.isnan(value):
        raise BadDataError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)
