"""A device that gives real results behind the limits and delays of one generation of drivers."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from nnsched.core.errors import Error, ResultCode, require
from nnsched.core.fence import Fence
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import ExecutionPreference, Priority
from nnsched.devices.blocking import BlockingDevice, BlockingStep
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.faults import Faults, Phase, Saboteur, contains, dead, run_corrupted
from nnsched.devices.interface import DeviceType, PreparedStep, PrepareOptions, Request, Slot
from nnsched.devices.levels import beyond_level, lacks
from nnsched.devices.prediction import compute_seconds
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, Shape
from nnsched.memory.packing import pack_multi_axis
from nnsched.memory.preference import device_preference
from nnsched.ops.inference import with_shapes


class SimulatedDevice(BlockingDevice):
    """`profile` is a stock one, "hidl-1.0" to "hidl-1.3" or "aidl-1" to "aidl-4", or a TOML file's path.

    `name` replaces the profile's, so that two devices can share one.
    """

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
        self.deaths = 0
        self._cpu = CpuDevice(threads=1)
        self._saboteur = Saboteur(Faults())
        self.faults = self.profile.faults

    @property
    def faults(self) -> Faults:
        """Setting them, from any thread, starts their counts anew and ends any hang."""
        return self._saboteur.faults

    @faults.setter
    def faults(self, faults: Faults) -> None:
        require(isinstance(faults, Faults), f"faults must be a Faults(...), not {faults!r}")
        self.stops_promptly = not faults.hangs
        self.deaths += faults.die is True  # Even if nobody calls before it returns.
        dismissed, self._saboteur = self._saboteur, Saboteur(faults)
        dismissed.dismiss()

    def suffer(self, phase: Phase, *, may_hang: bool = True) -> bool:
        """Raises or blocks as its faults say. Returns whether it hung."""
        saboteur = self._saboteur
        if saboteur.strikes("die"):
            self.deaths += 1
            raise dead("its driver has died (simulated)")
        hung = may_hang and saboteur.hang(phase)
        if saboteur.strikes(f"fail_{phase}"):
            raise Error(f"a simulated failure to {'answer' if phase == 'query' else phase}")
        return hung

    def open(self) -> None:
        self._cpu.open()
        super().open()

    def close(self) -> None:
        self._saboteur.dismiss()
        super().close()
        self._saboteur = Saboteur(self.faults)  # For the next runtime to use it.
        self._cpu.close()

    def supports(self, graph: Graph) -> Sequence[str | None]:
        self.suffer("query")
        boasts = self.faults.claim_everything
        return [None if boasts else self._refusal(graph, operation) for operation in graph.operations]

    def prepare(self, graph: Graph, options: PrepareOptions) -> PreparedStep:
        self.suffer("prepare")
        for operation in graph.operations:
            if reason := self._refusal(graph, operation):
                raise Error(f"{self.name} cannot run {operation.origin}: {reason}")
        if self.feature_level < FeatureLevel.HIDL_1_1:
            options = replace(options, preference=ExecutionPreference.FAST_SINGLE_ANSWER)
        return _Step(self, graph, self._cpu.prepare(graph, replace(options, packing=pack_multi_axis)))

    def _refusal(self, graph: Graph, operation: Operation) -> str | None:
        level, kind, listed = self.feature_level, operation.kind, self.profile.operations
        if reason := beyond_level(graph, operation, level):
            return reason
        if kind in self.profile.except_operations or not (listed is None or kind in listed):
            return f"its profile leaves out {kind}"
        sized = all(type_.is_static for type_ in graph.types(operation.outputs))
        if level < FeatureLevel.HIDL_1_2 and not sized:
            return lacks("an output of unknown shape", FeatureLevel.HIDL_1_2, level)
        inner = ((each, self._refusal(sub, each)) for sub in operation.subgraphs for each in sub.operations)
        return next((f"inside it, {each.origin}: {reason}" for each, reason in inner if reason), None)


class _Step(BlockingStep):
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
