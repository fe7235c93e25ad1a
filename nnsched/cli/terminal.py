"""All that the commands print. Text from models and files stays text: no markup, no control codes."""

import io
import logging
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO, TypeVar

from rich import filesize
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

_T = TypeVar("_T")

_UNWRAPPED = 10_000
"""The width of output that goes to a file or a pipe."""


def printable(text: str) -> str:
    """Spells out whatever could move the cursor, or reorder or hide the text around it."""

    def shown(character: str) -> str:
        harmless = character.isprintable() or unicodedata.category(character) == "Zs"
        return character if harmless else ascii(character)[1:-1]

    return text if text.isprintable() else "".join(map(shown, text))


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def _console(*, stderr: bool = False) -> Console:
    width = None if _is_terminal(sys.stderr if stderr else sys.stdout) else _UNWRAPPED
    return Console(stderr=stderr, width=width)


def _is_terminal(stream: TextIO | None) -> bool:
    """Python has None for a stream that was closed before it started."""
    return stream is not None and stream.isatty()


def say(line: object = "", *, indent: int = 0, style: str = "") -> None:
    text = _text(line, style)
    _console().print(Padding.indent(text, indent) if indent else text)


def heading(line: str) -> None:
    say()
    say(line, style="bold")


def note(line: str) -> None:
    """Goes to standard error, beside the results rather than among them."""
    _console(stderr=True).print(_text(line), soft_wrap=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*(Column(each, overflow="fold") for each in headers), box=None, header_style="dim")
    for row in rows:
        grid.add_row(*map(_text, row))
    _console().print(grid)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def size(count: int) -> str:
    return filesize.decimal(count).replace("bytes", "B").replace("byte", "B")


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Shows a terminal that work of unknown length goes on."""
    with _progress() as progress:
        progress.add_task(_text(activity).plain, total=None)
        yield


@contextmanager
def counting(activity: str, items: Sequence[_T]) -> Iterator[Iterable[_T]]:
    """Gives the items back, and shows a terminal how many have been taken."""
    with _progress(MofNCompleteColumn()) as progress:
        yield progress.track(items, description=_text(activity).plain, update_period=0.25)


def _progress(*counters: MofNCompleteColumn) -> Progress:
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), *counters, TimeElapsedColumn()),
        console=_console(stderr=True),
        transient=True,
        refresh_per_second=4,
        disable=not _is_terminal(sys.stderr),
    )


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"warning: {record.getMessage()}")


@contextmanager
def session() -> Iterator[None]:
    """Prints all warnings as notes, and escapes whatever the terminal cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("nnsched"), _Notes(logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    finally:
        log.removeHandler(handler)
