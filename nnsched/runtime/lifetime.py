"""What a runtime owns, and how that ends: by closing, at exit, or in the child of a fork."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Sequence

from nnsched.core.errors import BadStateError, CancelledError, as_error
from nnsched.core.fence import Fence
from nnsched.devices.interface import Device
from nnsched.runtime.health import Health
from nnsched.runtime.interrupts import Uninterrupted
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.roster import Roster
from nnsched.runtime.submission import Services
from nnsched.runtime.threads import Background
from nnsched.runtime.waiting import give_up

_log = logging.getLogger("nnsched")

_PATIENCE, _HASTY_PATIENCE = 5.0, 0.5
"""Seconds that closing waits for jobs, which nothing interrupts inside a device."""
_FORKED = "the runtime belongs to the process that forked this one; make a new Runtime here"


class Lifetime:
    def __init__(self, devices: Sequence[Device], health: Health, queue_limit: int) -> None:
        self._devices, self._health = devices, health
        self.services, self.background, self.roster = Services(queue_limit), Background(), Roster()
        self._closing, self._closed = threading.Lock(), Fence()
        _open_all(devices)
        _open.add(self)

    def adopt(self, launcher: Launcher) -> None:
        """Each keeps the other until the net is freed, so work in flight is found at exit."""
        self.roster.add(launcher)
        launcher.freed.add_callback(lambda _: self.roster.retire(launcher))

    def require_own(self) -> None:
        if self in _inherited:
            raise BadStateError(_FORKED)

    def close(self, *, hasty: bool) -> None:
        self._wind_down(self._stop(), hasty)
        self._closed.wait_sync()

    async def aclose(self, *, hasty: bool) -> None:
        closer = threading.Thread(target=self._wind_down, args=[self._stop(), hasty], name="nnsched close")
        closer.start()
        try:
            await self._closed
        except BaseException as interruption:
            await give_up(self._closed, lambda _: None, interruption)
            raise
        finally:
            closer.join()

    def _stop(self) -> list[Launcher]:
        reason = CancelledError("the runtime was closed", BadStateError.code)
        with Uninterrupted():
            self.background.abandon(reason)
            launchers = self.roster.open()
            for run in [run for launcher in launchers for run in launcher.admission.close()]:
                run.abort(reason.within(run.name))
        return launchers

    def _wind_down(self, launchers: Sequence[Launcher], hasty: bool) -> None:
        """Blocks. Only the first call has anything to do."""
        if not self._closing.acquire(blocking=False):
            return
        try:
            for launcher in launchers:
                launcher.freed.wait_sync()
            self._health.close()
            self.background.join(_HASTY_PATIENCE if hasty else _PATIENCE)
            self.services.alarms.close()
            _close_all(self._devices)
            for notice in list(self.services.notices):
                notice.log()
        finally:
            _open.discard(self)
            self._closed.signal()

    def orphan(self) -> None:
        """In the child of a fork, which has none of the threads: all work fails, and closing does nothing."""
        self._closing.acquire(blocking=False)
        self._closed.orphan(None)
        self.background.orphan(error := BadStateError(_FORKED))
        self.roster.orphan(error)
        for notice in self.services.notices:
            notice.dismiss()


_open = weakref.WeakSet[Lifetime]()
_inherited: list[Lifetime] = []
"""Those that were open at a fork. They are kept, since freeing a device could disturb the parent."""


def _open_all(devices: Sequence[Device]) -> None:
    for at, device in enumerate(devices):
        try:
            if any(device in lifetime._devices for lifetime in _inherited):
                raise BadStateError("it was in use when this process was forked; make a new one")
            device.open()
        except Exception as failure:
            _close_all(devices[:at])
            raise as_error(failure).within(f"device {device.name} failed to open") from failure


def _close_all(devices: Sequence[Device]) -> None:
    for device in devices:
        try:
            device.close()
        except Exception:
            _log.exception("device %s failed to close", device.name)


def _at_exit() -> None:
    """A thread that is still in a kernel would crash when the interpreter frees its code and memory."""
    for lifetime in list(_open):
        lifetime.close(hasty=True)


def _after_fork() -> None:
    for lifetime in list(_open):
        _inherited.append(lifetime)
        lifetime.orphan()
    _open.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
