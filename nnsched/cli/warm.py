"""nnsched warm"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from nnsched.cli import options, terminal
from nnsched.core.errors import FileError
from nnsched.kernels.simd import cache


def warm(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The models' files.")],
    threads: options.ThreadsOption = None,
    shapes: options.ShapesOption = None,
    signature: options.SignatureOption = None,
) -> None:
    """Compile models' CPU kernels into the cache, so that later processes start quickly."""
    try:
        folder = cache.folder()
    except OSError as failure:
        raise FileError(f"{failure.strerror}; set NNSCHED_CACHE_DIR") from failure
    try:  # The runtime shrugs off a cache that it cannot write, but here that is the whole job.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as failure:
        raise FileError(f"cannot write to {folder}: {failure.strerror}; set NNSCHED_CACHE_DIR") from failure
    for model in models:
        with options.set_up(model, threads=threads, signature=signature, shapes=shapes) as setup:
            terminal.say(f"The kernels of {setup.compile().name} are in {folder}")
