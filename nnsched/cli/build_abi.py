"""nnsched build-abi"""

from pathlib import Path
from typing import Annotated

import typer

from nnsched.cli import terminal


def build_abi(
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the library and its headers.")],
) -> None:
    """Build libneuralnetworks.so, through which NNAPI's clients run on nnsched."""
    from nnsched.ndk.build import build, libpython  # No other command needs the package.

    terminal.say(f"Wrote {build(output)}, and its headers in {output / 'include'}")
    if not libpython().exists():
        terminal.note(f"note: {libpython()} is missing, so only Python programs can use the library")
