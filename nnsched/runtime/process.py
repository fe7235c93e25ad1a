"""What becomes of open runtimes when the process exits or forks."""

import atexit
import os
import weakref
from collections.abc import Sequence
from typing import Protocol

from nnsched.core.errors import BadStateError, Error
from nnsched.devices.interface import Device


class Resident(Protocol):
    devices: tuple[Device, ...]

    def __exit__(self, kind: type[BaseException], /) -> None: ...
    def _orphan(self, error: Error) -> None: ...


open_runtimes: "weakref.WeakSet[Resident]" = weakref.WeakSet()
_inherited: list[Resident] = []
"""Those that were open at a fork. They are kept, since freeing a device could disturb the parent."""


def require_own(devices: Sequence[Device]) -> None:
    for device in devices:
        if any(device in runtime.devices for runtime in _inherited):
            raise BadStateError(
                f"device {device.name} was in use when this process was forked; make a new one"
            )


@atexit.register
def _close_all() -> None:
    """A thread that is still in a kernel would crash when the interpreter frees its code and memory."""
    for runtime in list(open_runtimes):
        runtime.__exit__(SystemExit)


def _orphan_all() -> None:
    message = "the runtime belongs to the process that forked this one; make a new Runtime here"
    for runtime in list(open_runtimes):
        _inherited.append(runtime)
        runtime._orphan(BadStateError(message))
    open_runtimes.clear()


os.register_at_fork(after_in_child=_orphan_all)
