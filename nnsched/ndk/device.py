"""The process's one runtime, and its devices as C sees them."""

import ctypes
import os
import threading
import time
from collections.abc import Sequence
from functools import cache

from nnsched.core.errors import Error, ResultCode, concerning, require
from nnsched.core.levels import FeatureLevel
from nnsched.devices import device_named, interface
from nnsched.model.nnapi import Operand, PositionalOperation, graph_from_nnapi
from nnsched.ndk.handles import Handled, handle_of
from nnsched.runtime.runtime import Runtime

_REVIVAL_POLL = 0.05
"""Seconds."""


class Device(Handled):
    def __init__(self, runtime: Runtime, device: interface.Device) -> None:
        self.runtime, self.device = runtime, device
        # Clients tell the CPU from accelerators by the name that it has on Android.
        name = "nnapi-reference" if device.name == "cpu" else device.name
        self._name = ctypes.create_string_buffer(name.encode())
        self._version = ctypes.create_string_buffer(device.version.encode())
        handle_of(self)

    def name(self) -> int:
        return ctypes.addressof(self._name)

    def version(self) -> int:
        return ctypes.addressof(self._version)

    def type(self) -> int:
        return self.device.type

    def feature_level(self) -> int:
        return min(self.device.feature_level, max(FeatureLevel))

    def wait(self) -> None:
        """Asks it a question until it lives to answer."""
        operands = [Operand("TENSOR_FLOAT32", (1,))] * 2
        question = graph_from_nnapi(operands, [PositionalOperation("RELU", (0,), (1,))], [0], [1])
        while True:
            try:
                self.device.supports(question)
            except Error as error:
                if error.code is ResultCode.DEAD_OBJECT:
                    time.sleep(_REVIVAL_POLL)
                    continue
            return


_starting = threading.Lock()


def everything() -> Sequence[Device]:
    with _starting:
        return _start()


@cache
def _start() -> tuple[Device, ...]:
    """As on Android, the CPU is always there, and comes last."""
    names = [name.strip() for name in os.environ.get("NNSCHED_DEVICES", "").split(",")]
    with concerning("NNSCHED_DEVICES"):
        devices = [
            device_named(name) for name in (*(each for each in names if each not in ("", "cpu")), "cpu")
        ]
        runtime = Runtime(devices)
    return tuple(Device(runtime, each) for each in devices)


def runtime() -> Runtime:
    return everything()[0].runtime


def count() -> int:
    return len(everything())


def at(index: int) -> Device:
    require(index < count(), f"there is no device {index}; there are {count()}")
    return everything()[index]


def distinct(devices: Sequence[Device]) -> list[interface.Device]:
    require(devices, "the list of devices is empty")
    require(len(set(devices)) == len(devices), "a device is listed twice")
    return [each.device for each in devices]
