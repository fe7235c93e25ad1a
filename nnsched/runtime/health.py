"""What a runtime remembers of each device's work and failures."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from nnsched.core.errors import Error, as_error
from nnsched.devices.interface import Device

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class DeviceStatistics:
    failures: int = 0


class Health:
    def __init__(self, devices: Sequence[Device], hang_timeout: float | None) -> None:
        self._lock = threading.Lock()
        self._statistics = dict.fromkeys(devices, DeviceStatistics())

    def objection(self, device: Device) -> str | None:
        """Why new plans should do without the device."""
        return None

    def call(self, device: Device, method: Callable[[], T]) -> T:
        """Calls one of the device's slow methods, and remembers a failure."""
        try:
            return method()
        except Exception as failure:
            self.failed(device, as_error(failure))
            raise

    def failed(self, device: Device, error: Error) -> None:
        with self._lock:
            known = self._statistics[device]
            self._statistics[device] = replace(known, failures=known.failures + 1)

    def statistics(self) -> dict[str, DeviceStatistics]:
        with self._lock:
            return {device.name: each for device, each in self._statistics.items()}

    def close(self) -> None:
        """Ends its threads."""
