"""A tensor in a device's own memory."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nnsched.core.errors import BadStateError
from nnsched.graph.types import Array, Extents

if TYPE_CHECKING:
    from nnsched.devices.interface import Device


class DeviceBuffer(ABC):
    """It is C-contiguous, and is freed when it is dropped. Any thread may call it."""

    def __init__(self, device: Device, dtype: np.dtype[Any], shape: Extents) -> None:
        self.device, self.dtype, self.shape = device, dtype, shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, into: Array) -> None:
        """Blocks while it copies the tensor to a contiguous array of its type and shape."""

    @abstractmethod
    def write(self, array: Array) -> None:
        """Blocks while it copies from such an array."""

    def overlaps(self, other: Self) -> bool:
        """With another buffer of its device. One that adopts tensors must compare their addresses."""
        return self is other

    def __dlpack__(self, **options: Any) -> Any:
        """Optional, with `__dlpack_device__`: lends the tensor to another library."""
        raise self._private()

    def __dlpack_device__(self) -> tuple[int, int]:
        raise self._private()

    def _private(self) -> BadStateError:
        return BadStateError(f"device {self.device.name} does not lend its memory; copy it with np.array()")
