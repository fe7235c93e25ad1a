"""Keeps a folder of cached files within a size, by dropping those that were used longest ago.

The folder may be one that the user named, so a file is deleted only if its name and first bytes are ours.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CacheFiles:
    pattern: str
    magic: bytes
    most_bytes: int

    def listed(self, folder: Path) -> dict[Path, os.stat_result]:
        found = {}
        with suppress(FileNotFoundError):
            for path in folder.iterdir():
                with suppress(FileNotFoundError):  # Another process may be trimming too.
                    if re.fullmatch(self.pattern, path.name) and path.is_file():
                        found[path] = path.stat()
        return found

    def trim(self, folder: Path, most_bytes: int | None = None) -> None:
        room, files = self.most_bytes if most_bytes is None else most_bytes, self.listed(folder)
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns, reverse=True):
            if (room := room - max(files[path].st_size, 1)) < 0:
                with suppress(FileNotFoundError):
                    with path.open("rb") as file:
                        is_ours = file.read(len(self.magic)) == self.magic
                    if is_ours:
                        path.unlink()


def mark_used(path: Path) -> None:
    """Many file systems do not record reads. A cache that is read-only is never trimmed either."""
    with suppress(OSError):
        os.utime(path)
