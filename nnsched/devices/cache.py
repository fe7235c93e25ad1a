"""The compilation cache: files that are named by what they were made from, and checked before use."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnsched.core import spill
from nnsched.core.cache_files import COMPILATIONS, mark_used
from nnsched.graph.graph import Graph
from nnsched.graph.types import Rounding

_log = logging.getLogger("nnsched")

_VERSION = 1
_HEADER = b"nnsched cache %d\n" % _VERSION


class CacheEntry:
    """Bytes that outlive the process. It never raises: a cache that fails only costs time."""

    def __init__(self, folder: Path, key: Callable[[], object]) -> None:
        """The key counts by its repr. It is worked out on first use, since that may read every weight."""
        self._folder, self._key = folder, key

    @cached_property
    def _path(self) -> Path:
        return self._folder / f"{hashlib.sha256(repr(self._key()).encode()).hexdigest()}.nncache"

    def load(self) -> bytes | None:
        """Just what was last stored, or None if that is missing, damaged or in another format."""
        with suppress(OSError):
            if self._path.is_file():
                with self._path.open("rb") as file:
                    if file.read(len(_HEADER)) == _HEADER:
                        seal, data = file.read(hashlib.sha256().digest_size), file.read()
                        mark_used(self._path)
                        return data if seal == self._seal(data) else None
        return None

    def store(self, data: bytes) -> None:
        """Other processes see the old contents or the new, never a part."""
        try:
            COMPILATIONS.write(self._path, lambda file: file.writelines((_HEADER, self._seal(data), data)))
        except OSError as failure:
            _log.info("nothing was cached in %s: %s", self._folder, failure)

    @property
    def folder(self) -> Path | None:
        """Where the CPU keeps its larger files. None in a hosted device's process."""
        return self._folder

    def _seal(self, data: bytes) -> bytes:
        """It covers the name too, so that one entry cannot pass for another."""
        digest = hashlib.sha256(self._path.name.encode())
        digest.update(data)
        return digest.digest()


def fingerprint(graph: Graph, *, values: bool = True, hasher: Callable[[bytes], Any] = hashlib.sha256) -> str:
    """The same for graphs that differ only in their names or, without `values`, in their constants."""
    digest = hasher(repr((type(graph).__name__, graph.inputs, graph.outputs, graph.relaxed)).encode())
    for tensor in graph.tensors:
        digest.update(repr((tensor.type, tensor.value is None)).encode())
        if tensor.type.rounding is not Rounding.NNAPI:  # The repr leaves it out.
            digest.update(tensor.type.rounding.name.encode())
        if values and tensor.value is not None:
            if not tensor.value.flags.c_contiguous:  # The pieces come in the order of memory.
                digest.update(repr(tensor.value.strides).encode())
            for piece in spill.pieces(tensor.value):
                digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    for operation in graph.operations:
        attrs = {
            name: fingerprint(value, values=values, hasher=hasher) if isinstance(value, Graph) else value
            for name, value in sorted(operation.attrs.items())
        }
        digest.update(repr((operation.kind, operation.inputs, operation.outputs, attrs)).encode())
    return str(digest.hexdigest())
