"""nnsched cache"""

from pathlib import Path
from typing import Annotated

import typer

from nnsched.cli import terminal
from nnsched.core.cache_files import COMPILATIONS
from nnsched.core.errors import FileError, reason_for
from nnsched.kernels.simd import cache as kernels


def cache(
    folder: Annotated[
        Path | None,
        typer.Argument(
            exists=True, file_okay=False, help="A folder that was given to compile() as its cache."
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete the cached files, and no others.")] = False,
) -> None:
    """Show the size of the kernel cache, or of a compilation cache."""
    files = COMPILATIONS if folder else kernels.FILES
    try:
        folder = folder or kernels.folder()
        if clear:
            files.trim(folder, 0)
        sizes = [each.st_size for each in files.listed(folder).values()]
    except OSError as failure:
        raise FileError(
            f"cannot {'clear' if clear else 'read'} the cache: {reason_for(failure)}"
        ) from failure
    terminal.table(
        ["folder", "files", "size", "limit"],
        [[folder, len(sizes), terminal.size(sum(sizes)), terminal.size(files.most_bytes)]],
    )
