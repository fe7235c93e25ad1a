"""Puts Ctrl-C off for a moment. One in the middle of a submission would leave a run that can never end."""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` take as long as a small run.
import threading
from functools import partial
from types import FrameType
from typing import Any


class Uninterrupted:
    """Delivers a SIGINT that came during its block when the block ends."""

    _handler: Any = None
    _caught: tuple[int, FrameType | None] | None = None

    def __enter__(self) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        may_raise = callable(handler) and type(handler) is not partial  # That of `asyncio.run` only cancels.
        if may_raise and threading.get_ident() == threading.main_thread().ident:
            self._handler = _signal.signal(_signal.SIGINT, self._catch)

    def _catch(self, number: int, frame: FrameType | None) -> None:
        self._caught = number, frame

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)
