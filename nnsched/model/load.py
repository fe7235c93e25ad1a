"""Reads a model from a file or from its bytes."""

import os
import stat
from pathlib import Path

from nnsched.core.errors import BadDataError, Error, FileError, ResultCode, concerning
from nnsched.model.model import Model
from nnsched.model.tflite.convert import model_from_tflite
from nnsched.model.tflite.schema import IDENTIFIER

_HEAD_BYTES = 64


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview, *, signature: str | None = None
) -> Model:
    """The checked model in a .tflite file, given by its path or its contents.

    `signature` picks one of the file's named entry points, and names the inputs and outputs as that does.
    The model keeps nothing that the caller can change.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source))
        with concerning(_printable(str(path))):
            return model_from_tflite(_read(path), _printable(path.name), signature)
    with concerning("the model's bytes"):
        return model_from_tflite(_copy(source), "model", signature)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FileError("cannot read it: it is not a regular file")
        with path.open("rb", buffering=0) as file:
            _check_format(file.read(_HEAD_BYTES))
            file.seek(0)
            return file.read()
    except Error:
        raise
    except (OSError, ValueError) as failure:
        raise FileError(f"cannot read it: {getattr(failure, 'strerror', None) or failure}") from failure
    except MemoryError:
        raise Error("it does not fit in memory", ResultCode.OUT_OF_MEMORY) from None


def _copy(source: bytes | bytearray | memoryview) -> bytes:
    try:
        data = source if type(source) is bytes else memoryview(source).tobytes()
    except (TypeError, ValueError):
        raise BadDataError(f"expected a path or a file's bytes, not {type(source).__name__}") from None
    _check_format(data[:_HEAD_BYTES])
    return data


def _check_format(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise BadDataError("it is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`")
    if head[4:8] != IDENTIFIER:
        found = f"it starts with {head[:8]!r}" if head else "it is empty"
        raise BadDataError(f"it is not a .tflite file: {found}")
