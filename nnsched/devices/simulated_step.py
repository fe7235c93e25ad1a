"""A step on a simulated device: computed on the CPU, and then held back as its profile says."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from nnsched.core.errors import Error, ResultCode
from nnsched.core.fence import Fence
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import Priority
from nnsched.devices.blocking import BlockingStep
from nnsched.devices.faults import contains, dead, run_corrupted
from nnsched.devices.interface import PreparedStep, Request, Slot
from nnsched.devices.levels import lacks
from nnsched.devices.prediction import compute_seconds
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array, Shape
from nnsched.memory.preference import device_preference
from nnsched.ops.inference import with_shapes

if TYPE_CHECKING:
    from nnsched.devices.simulated import SimulatedDevice


class SimulatedStep(BlockingStep):
    device: SimulatedDevice

    def __init__(self, device: SimulatedDevice, graph: Graph, inner: PreparedStep) -> None:
        super().__init__(device)
        self.preference, self.interpreted = device.profile.preference, inner.interpreted
        self._graph, self._inner, self._level = graph, inner, device.feature_level
        self._deaths = device.deaths
        self._alignment = device_preference(self._level, self.preference).alignment
        self._compute_seconds = lru_cache(maxsize=32)(lambda shapes: _compute_seconds(device, graph, shapes))

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        # A request that was submitted under the promise to stop promptly may hold a caller's memory.
        perform = partial(self._perform, request, not self.device.stops_promptly)
        if self._level >= FeatureLevel.HIDL_1_3:
            return self.device.queue.submit(perform, request, wait_for)
        if not wait_for:
            plain = replace(request, priority=Priority.MEDIUM, deadline=None)
            return self.device.queue.submit(perform, plain, ())
        refused = Fence()
        refused.fail(self._error("waiting for a fence", FeatureLevel.HIDL_1_3))
        return refused

    def _perform(self, submitted: Request, may_hang: bool, request: Request) -> None:
        submitted.started = request.started
        if self.device.suffer("run", may_hang=may_hang):
            request = replace(request, stop=Fence(), deadline=None)  # It carries on as if no time had passed.
        if self._deaths != self.device.deaths:
            raise dead("the step was prepared before its driver died")
        self.execute(request)

    def execute(self, request: Request) -> None:
        started = time.monotonic()
        if self._level < FeatureLevel.HIDL_1_2:
            if any(slot.array is None for slot in request.outputs):
                raise self._error("an output of unknown shape", FeatureLevel.HIDL_1_2)
            if any(array.size == 0 for array in _arrays(request)):
                raise self._error("a zero-sized tensor", FeatureLevel.HIDL_1_2)
        inputs, outputs = [*map(self._admit, request.inputs)], [*map(self._admit, request.outputs)]
        admitted, faults = replace(request, inputs=inputs, outputs=outputs), self.device.faults
        if faults.corrupt is not None and contains(self._graph, faults.corrupt):
            run_corrupted(self._graph, faults.corrupt, admitted)
        else:
            self._inner.submit(admitted, ()).wait_sync()
        for slot, own in zip(request.outputs, outputs, strict=True):
            if slot.array is None:
                slot.array = own.array
            elif own.array is not None and own.array is not slot.array:
                slot.fill(own.array)
        costs, moved = self.device.costs, sum(array.nbytes for array in _arrays(request))
        shapes = tuple(None if slot.array is None else slot.array.shape for slot in request.inputs)
        overhead = costs.launch_seconds + moved * costs.transfer_seconds_per_byte
        _hold(request, until=started + (overhead + self._compute_seconds(shapes)) * faults.slowdown)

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
        return Error(f"{self.device.name}: {lacks(feature, needed, self._level)}", ResultCode.OP_FAILED)


def _arrays(request: Request) -> list[Array]:
    return [slot.array for slot in (*request.inputs, *request.outputs) if slot.array is not None]


def _compute_seconds(device: SimulatedDevice, graph: Graph, shapes: Sequence[Shape]) -> float:
    return compute_seconds(graph if None in shapes else with_shapes(graph, shapes), device.costs)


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
