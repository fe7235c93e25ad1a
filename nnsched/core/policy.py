"""What a caller can ask of the scheduler."""

from enum import IntEnum

DEFAULT_LOOP_TIMEOUT = 2.0
MAX_LOOP_TIMEOUT = 15.0


class Priority(IntEnum):
    LOW = 90
    MEDIUM = 100
    HIGH = 110


class ExecutionPreference(IntEnum):
    LOW_POWER = 0
    FAST_SINGLE_ANSWER = 1
    SUSTAINED_SPEED = 2
