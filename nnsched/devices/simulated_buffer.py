"""A tensor in a simulated device's memory: runs use it for nothing, and a copy takes its transfer time."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from nnsched.core.errors import BadDataError, ResultCode
from nnsched.devices.buffer import DeviceBuffer
from nnsched.graph.types import Array, TensorType
from nnsched.memory.pages import aligned_empty
from nnsched.memory.preference import device_preference

if TYPE_CHECKING:
    from nnsched.devices.simulated import SimulatedDevice


class SimulatedBuffer(DeviceBuffer):
    device: SimulatedDevice

    def __init__(self, device: SimulatedDevice, type_: TensorType) -> None:
        super().__init__(device, type_.dtype, type_.extents)
        alignment = device_preference(device.feature_level, device.profile.preference).alignment
        self._array = aligned_empty(self.shape, self.dtype, alignment)
        self._deaths = device.deaths

    @property
    def array(self) -> Array:
        """For the device's own steps."""
        if self._deaths != self.device.deaths:  # The argument is at fault, not the driver that came after.
            raise BadDataError(f"the memory was lost when {self.device.name} died", ResultCode.DEAD_OBJECT)
        return self._array

    def read(self, into: Array) -> None:
        self._transfer(self.array, into)

    def write(self, array: Array) -> None:
        self._transfer(array, self.array)

    def _transfer(self, source: Array, destination: Array) -> None:
        destination[...] = source
        time.sleep(self.device.transfer([source]) * self.device.costs.transfer_seconds_per_byte)
