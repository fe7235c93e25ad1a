"""A device that gives real results behind the limits and delays of one generation of drivers."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from nnsched.core.errors import Error, ResultCode, require
from nnsched.core.fence import Fence
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import ExecutionPreference, Priority
from nnsched.devices.blocking import BlockingDevice, BlockingStep
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.interface import DeviceType, PreparedStep, PrepareOptions, Request, Slot
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, Kind, Shape
from nnsched.memory.packing import pack_multi_axis
from nnsched.memory.preference import device_preference
from nnsched.ops.calls import feature_level, work
from nnsched.ops.inference import with_shapes


class SimulatedDevice(BlockingDevice):
    """`profile` is a stock one, "hidl-1.0" to "hidl-1.3" or "aidl-1" to "aidl-4", or a TOML file's path.

    `name` replaces the profile's, so that two devices can share one.
    """

    stops_promptly = True
    misaligned_copies = 0
    """How many buffers it has had to copy because they missed its alignment."""

    def __init__(self, profile: str | os.PathLike[str], *, name: str | None = None) -> None:
        from nnsched.devices.profile import load_profile  # pydantic is slow to import.

        self.profile = load_profile(profile)
        require(name is None or (isinstance(name, str) and name), f"a device cannot be called {name!r}")
        super().__init__(name or self.profile.name)
        self.feature_level, self.costs = self.profile.feature_level, self.profile.costs
        tells_of_itself = self.feature_level >= FeatureLevel.HIDL_1_2
        self.type = DeviceType[self.profile.type.upper()] if tells_of_itself else DeviceType.UNKNOWN
        self.version = self.profile.version if tells_of_itself else "UNKNOWN"
        self._cpu = CpuDevice(threads=1)

    def open(self) -> None:
        self._cpu.open()
        super().open()

    def close(self) -> None:
        super().close()
        self._cpu.close()

    def supports(self, graph: Graph) -> Sequence[str | None]:
        return [self._refusal(graph, operation) for operation in graph.operations]

    def prepare(self, graph: Graph, options: PrepareOptions) -> PreparedStep:
        for operation, reason in zip(graph.operations, self.supports(graph), strict=True):
            if reason is not None:
                raise Error(f"{self.name} cannot run {operation.origin}: {reason}")
        if self.feature_level < FeatureLevel.HIDL_1_1:
            options = replace(options, preference=ExecutionPreference.FAST_SINGLE_ANSWER)
        return _Step(self, graph, self._cpu.prepare(graph, replace(options, packing=pack_multi_axis)))

    def _refusal(self, graph: Graph, operation: Operation) -> str | None:
        level, needed, listed = self.feature_level, feature_level(graph, operation), self.profile.operations
        if needed is None:
            return "NNAPI has no such operation for these types, ranks and attributes"
        if needed > level:
            return _lacks("it", needed, level)
        if operation.kind in self.profile.except_operations or not (
            listed is None or operation.kind in listed
        ):
            return f"its profile leaves out {operation.kind}"
        if level < FeatureLevel.HIDL_1_2:
            if not all(type_.is_static for type_ in graph.types(operation.outputs)):
                return _lacks("an output of unknown shape", FeatureLevel.HIDL_1_2, level)
            if any(0 in (type_.shape or ()) for type_ in graph.types((*operation.reads, *operation.outputs))):
                return _lacks("a zero-sized tensor", FeatureLevel.HIDL_1_2, level)
        inner = ((each, self._refusal(sub, each)) for sub in operation.subgraphs for each in sub.operations)
        return next((f"inside it, {each.origin}: {reason}" for each, reason in inner if reason), None)


class _Step(BlockingStep):
    device: SimulatedDevice

    def __init__(self, device: SimulatedDevice, graph: Graph, inner: PreparedStep) -> None:
        super().__init__(device)
        self.preference, self.interpreted = device.profile.preference, inner.interpreted
        self._inner, self._level = inner, device.feature_level
        self._alignment = device_preference(self._level, self.preference).alignment
        self._compute_seconds = lru_cache(maxsize=32)(lambda shapes: _compute_seconds(device, graph, shapes))

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        if self._level >= FeatureLevel.HIDL_1_3:
            return super().submit(request, wait_for)
        if not wait_for:
            return super().submit(replace(request, priority=Priority.MEDIUM, deadline=None), ())
        refused = Fence()
        refused.fail(self._error("waiting for a fence", FeatureLevel.HIDL_1_3))
        return refused

    def execute(self, request: Request) -> None:
        started = time.monotonic()
        if self._level < FeatureLevel.HIDL_1_2:
            if any(slot.array is None for slot in request.outputs):
                raise self._error("an output of unknown shape", FeatureLevel.HIDL_1_2)
            if any(array.size == 0 for array in _arrays(request)):
                raise self._error("a zero-sized tensor", FeatureLevel.HIDL_1_2)
        inputs, outputs = [*map(self._admit, request.inputs)], [*map(self._admit, request.outputs)]
        self._inner.submit(replace(request, inputs=inputs, outputs=outputs), ()).wait_sync()
        for slot, own in zip(request.outputs, outputs, strict=True):
            if slot.array is None:
                slot.array = own.array
            elif own.array is not None and own.array is not slot.array:
                slot.fill(own.array)
        costs, moved = self.device.costs, sum(array.nbytes for array in _arrays(request))
        shapes = tuple(None if slot.array is None else slot.array.shape for slot in request.inputs)
        seconds = (
            costs.launch_seconds + moved * costs.transfer_seconds_per_byte + self._compute_seconds(shapes)
        )
        _hold(request, until=started + seconds)

    def close(self) -> None:
        self._inner.close()

    def _admit(self, slot: Slot) -> Slot:
        """The buffer as the driver gets it: aligned, and without padding below level 31."""
        array = slot.array
        if array is None or not array.size or array.ctypes.data % self._alignment == 0:
            return Slot(array, slot.padding if self._level >= FeatureLevel.AIDL_1 else 0)
        self.device.misaligned_copies += 1  # Only the device's one thread comes here.
        room = np.empty(array.nbytes + self._alignment, np.uint8)
        copy = np.ndarray(array.shape, array.dtype, room, offset=-room.ctypes.data % self._alignment)
        copy[...] = array
        return Slot(copy)

    def _error(self, feature: str, needed: FeatureLevel) -> Error:
        return Error(f"{self.device.name}: {_lacks(feature, needed, self._level)}", ResultCode.OP_FAILED)


def _lacks(feature: str, needed: FeatureLevel, level: FeatureLevel) -> str:
    return f"{feature} needs feature level {needed:d}, and the device has {level:d}"


def _arrays(request: Request) -> list[Array]:
    return [slot.array for slot in (*request.inputs, *request.outputs) if slot.array is not None]


def _compute_seconds(device: SimulatedDevice, graph: Graph, shapes: Sequence[Shape]) -> float:
    if None not in shapes:
        graph = with_shapes(graph, shapes)
    units = 0.0
    for operation in graph.operations:
        kind = graph.tensors[(*operation.reads, *operation.outputs)[0]].type.kind
        figures = (
            device.costs.relaxed if graph.relaxed and kind is Kind.FLOAT32 else device.costs.by_kind[kind]
        )
        units += (work(graph, operation) or 0) * figures.time
    return units / device.profile.cpu_multiply_adds_per_second


def _hold(request: Request, until: float) -> None:
    """Sleeps until then, but raises as soon as the request is stopped or its deadline passes."""
    stopped = threading.Event()

    def wake(_: Fence) -> None:
        stopped.set()

    request.stop.add_callback(wake)
    try:
        while (now := time.monotonic()) < until:
            end = until if request.deadline is None else min(until, request.deadline)
            stopped.wait(min(end - now, threading.TIMEOUT_MAX))
            request.checkpoint()
    finally:
        request.stop.remove_callback(wake)
