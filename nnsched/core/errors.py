"""Every failure is an `Error` that carries one of NNAPI's result codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Self


class ResultCode(IntEnum):
    NO_ERROR = 0
    OUT_OF_MEMORY = 1
    INCOMPLETE = 2
    UNEXPECTED_NULL = 3
    BAD_DATA = 4
    OP_FAILED = 5
    BAD_STATE = 6
    UNMAPPABLE = 7
    OUTPUT_INSUFFICIENT_SIZE = 8
    UNAVAILABLE_DEVICE = 9
    MISSED_DEADLINE_TRANSIENT = 10
    MISSED_DEADLINE_PERSISTENT = 11
    RESOURCE_EXHAUSTED_TRANSIENT = 12
    RESOURCE_EXHAUSTED_PERSISTENT = 13
    DEAD_OBJECT = 14


class Error(Exception):
    """Any failure of nnsched. `code` is NNAPI's result code for it."""

    code = ResultCode.OP_FAILED

    def __init__(self, message: str, code: ResultCode | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes.

    def within(self, subject: object) -> Self:
        """A copy whose message starts with the subject. The original may be shared, so it stays as it is."""
        copy = type(self).__new__(type(self), f"{subject}: {self}")
        copy.args = (f"{subject}: {self}",)
        copy.__dict__.update(self.__dict__)
        copy.__cause__ = self.__cause__
        return copy.with_traceback(self.__traceback__)


class BadDataError(Error, ValueError):
    """A model, argument or option is invalid."""

    code = ResultCode.BAD_DATA


class BadIndexError(BadDataError, IndexError, KeyError):
    """Nothing has that name or position."""


class FileError(Error, OSError):
    """A file cannot be read or written."""

    code = ResultCode.BAD_DATA


class BadStateError(Error, RuntimeError):
    """The object is closed, or is not ready for this call."""

    code = ResultCode.BAD_STATE


class DeadlineError(Error, TimeoutError):
    """A deadline or a loop timeout passed."""

    code = ResultCode.MISSED_DEADLINE_TRANSIENT


class HangError(Error):
    """A device has finished nothing for too long."""

    code = ResultCode.UNAVAILABLE_DEVICE


class InsufficientSizeError(Error):
    """A result does not fit the memory that was given for it."""

    code = ResultCode.OUTPUT_INSUFFICIENT_SIZE
    shapes: tuple[tuple[int, ...], ...] = ()
    """The true shape of each output."""
    sufficient: tuple[bool, ...] = ()
    """For each output, whether it did fit."""


class CancelledError(Error):
    """The work was cancelled before it finished."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadDataError(message)


@contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Starts the message of any `Error` raised inside with the file, operation or tensor at fault."""
    try:
        yield
    except Error as error:
        error.args = (f"{subject}: {error}",)
        raise


def as_error(failure: BaseException) -> Error:
    """The failure itself if it is ours, or else an `Error` that it caused."""
    if isinstance(failure, Error):
        return failure
    code = ResultCode.OUT_OF_MEMORY if isinstance(failure, MemoryError) else ResultCode.OP_FAILED
    error = Error(f"{type(failure).__name__}: {failure}", code)
    error.__cause__ = failure
    return error


def reason_for(failure: Exception) -> str:
    """Without the number and the path that an OSError's own text repeats."""
    return str(getattr(failure, "strerror", None) or failure)
