"""Arguments that are checked once and launched many times."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Unpack

from nnsched.core.errors import BadDataError, BadStateError
from nnsched.core.fence import Fence
from nnsched.runtime.execution import Execution
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.options import RunOptions
from nnsched.runtime.repetition import Bound
from nnsched.runtime.tensors import Result

if TYPE_CHECKING:
    from nnsched.runtime.net import Burst


class Binding:
    """Made by `Net.bind`. Each launch reads what the inputs hold then, and only one may be unfinished."""

    def __init__(self, launcher: Launcher, bound: Bound) -> None:
        self._launcher, self._bound = launcher, bound
        self._busy = threading.Lock()
        self._started: Fence | None = None

    async def run(self, *, burst: Burst | None = None, **options: Unpack[RunOptions]) -> Result:
        """As `Net.run`, or with a burst of the same net as `Burst.run`."""
        launcher, bound = self._launcher, self._bound
        with self._turn(burst):
            if burst is None:
                return (await launcher.run((), launcher.initial, options, bound))[0]
            with burst._turn() as carried:
                return burst._keep(await launcher.run((), carried, options, bound))

    def run_sync(self, *, burst: Burst | None = None, **options: Unpack[RunOptions]) -> Result:
        launcher, bound = self._launcher, self._bound
        with self._turn(burst):
            if burst is None:
                return launcher.run_sync((), launcher.initial, options, bound)[0]
            with burst._turn() as carried:
                return burst._keep(launcher.run_sync((), carried, options, bound))

    def start(self, **options: Unpack[RunOptions]) -> Execution:
        """As `Net.start`, but it borrows every input."""
        with self._turn(None):
            execution = self._launcher.start((), options, self._bound)
            self._started = execution.fence
        return execution

    @contextmanager
    def _turn(self, burst: Burst | None) -> Iterator[None]:
        name = self._launcher.name
        if burst is not None and getattr(burst, "_launcher", None) is not self._launcher:
            raise BadDataError(f"{name}: burst must be one that this net's burst() made")
        if self._busy.acquire(blocking=False):
            try:
                if self._started is None or self._started.done():
                    yield
                    return
            finally:
                self._busy.release()
        raise BadStateError(f"{name}: this binding is busy; wait for its run, or bind other buffers")
