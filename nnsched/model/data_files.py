"""The files beside a model that hold its weights."""

import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from nnsched.core.archive import digest_of
from nnsched.core.errors import BadDataError, Error, FileError, reason_for, require


class DataFiles:
    def __init__(self, model: Path | None, *, notes_digests: bool = False) -> None:
        """`model` is None for one that was given as bytes."""
        self._model, self._notes_digests = model, notes_digests
        self.digests: dict[str, str] = {}
        """By location, of each file as it was before anything was read from it."""

    @contextmanager
    def opened(self, location: str) -> Iterator[BinaryIO]:
        if self._model is None:
            raise BadDataError(
                f"it is stored in the file {location!r}; load the model by its path, not its bytes"
            )
        try:
            target = _confined(self._model, location)
            if not stat.S_ISREG(target.stat().st_mode):
                raise OSError("it is not a regular file")
            with target.open("rb") as file:
                if self._notes_digests and location not in self.digests:
                    self.digests[location] = digest_of(file)
                yield file
        except BadDataError:
            raise
        except (OSError, RuntimeError, TypeError, ValueError) as failure:
            raise FileError(f"cannot read its data from {location!r}: {reason_for(failure)}") from failure

    def have(self, digests: Mapping[str, str]) -> bool:
        """Whether the files at these locations can be read, and hold just that."""
        current = DataFiles(self._model)
        try:
            for location, digest in digests.items():
                with current.opened(location) as file:
                    if digest_of(file) != digest:
                        return False
        except Error:
            return False
        return True


def _confined(model: Path, location: str) -> Path:
    """The real file, if it lies under the model's folder.

    A hub's cache links each of a model's files into one store, so it may also lie beside the real model.
    """
    relative, outside = Path(location), f"its data in {location!r} lies outside the model's folder"
    require(not relative.anchor and ".." not in relative.parts, outside)
    target = (model.parent / relative).resolve()
    require(target.is_relative_to(model.parent.resolve()) or target.parent == model.resolve().parent, outside)
    return target
