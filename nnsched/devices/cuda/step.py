"""A step on a GPU: a graph for each set of shapes, and runs that queue behind each other's events."""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nnsched.core.errors import Error
from nnsched.core.fence import Fence, all_of, trace_hints
from nnsched.devices.blocking import BlockingDevice
from nnsched.devices.cuda.driver import Handle
from nnsched.devices.cuda.memory import Heap
from nnsched.devices.cuda.replay import Replay
from nnsched.devices.interface import PreparedStep, Request
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array, Shape
from nnsched.kernels.cuda.assembler import PREFERENCE, Listing
from nnsched.kernels.cuda.lowering import deciding_inputs, lower
from nnsched.kernels.lowering.constants import Constants
from nnsched.memory.blocks import Strategy
from nnsched.ops.inference import fold_constants, specialised

_MAX_LISTINGS = 64
_MAX_BYTES = 1 << 30
"""Of the memory that a step holds for other shapes than the newest."""


class GpuFence(Fence):
    """A run's fence. Once `launched` has signalled, the GPU can wait for `event` in its place."""

    __slots__ = ("device", "event", "launched", "writes_host")

    def __init__(self, device: BlockingDevice) -> None:
        super().__init__()
        self.device, self.launched = device, Fence()
        self.event: Handle | None = None
        self.writes_host = False
        """Whether this run, or one before it, has results that the event does not cover."""


@dataclass
class _Specialisation:
    listing: Listing
    idle: list[Replay] = field(default_factory=list)


class CudaStep(PreparedStep):
    preference = PREFERENCE

    def __init__(self, device: BlockingDevice, heap: Heap, graph: Graph, packing: Strategy) -> None:
        self._device, self._heap, self._graph, self._packing = device, heap, fold_constants(graph), packing
        self._deciding, self._constants = deciding_inputs(self._graph), Constants()
        self._lock, self._known = threading.Lock(), dict[Hashable, _Specialisation]()
        types = graph.types(graph.inputs)
        if not self._deciding and all(type_.is_static for type_ in types):
            first = self._specialised([type_.shape for type_ in types], {})
            with heap.driver:
                first.idle.append(Replay(device, heap, first.listing))

    def _specialised(self, shapes: Sequence[Shape], values: dict[int, Array | None]) -> _Specialisation:
        key = *shapes, *(each.tobytes() for each in values.values() if each is not None)
        if found := self._known.get(key):
            return found
        with self._lock:
            if key not in self._known:
                graph = specialised(self._graph, shapes, values)
                listing = lower(graph, self._constants, self._heap.driver.multiprocessors, self._packing)
                self._make_room()
                self._known[key] = _Specialisation(listing)
            return self._known[key]

    def _make_room(self) -> None:
        held = {key: sum(each.listing.bins) * len(each.idle) for key, each in self._known.items()}
        while len(held) >= _MAX_LISTINGS or sum(held.values()) > _MAX_BYTES:
            oldest = next(iter(held))
            del held[oldest], self._known[oldest]

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        run, earlier, awaited = GpuFence(self._device), list[GpuFence](), list[Fence]()
        for fence in wait_for:
            runs = trace_hints(fence, self._is_unfinished_run)
            earlier += runs or ()
            awaited += [fence] if runs is None else [each.launched for each in runs]

        def finish(done: Fence) -> None:
            run.launched.settle(done.error)
            run.settle(done.error)

        execute = partial(self._execute, run, earlier, wait_for)
        self._device.queue.submit(execute, request, awaited).add_callback(finish)
        return run

    def _is_unfinished_run(self, fence: Fence) -> bool:
        return isinstance(fence, GpuFence) and fence.device is self._device and not fence.done()

    def _execute(
        self, run: GpuFence, earlier: Sequence[GpuFence], wait_for: Sequence[Fence], request: Request
    ) -> None:
        driver = self._heap.driver
        driver.collect()
        run.writes_host = any(each.writes_host for each in earlier)
        reads_host = not all(slot.on(self._device) for slot in request.inputs)
        if self._deciding or (run.writes_host and reads_host):
            _wait(wait_for, request)
        with driver:
            shaped = self._for(request)
            replay = self._replay_for(shaped, request)
            replay.launch(request, [each.event for each in earlier if each.event])
            run.event = replay.done
            run.writes_host |= any(map(replay.goes_to_host, request.outputs))
            run.launched.signal()
            failure = replay.wait(request)
        try:
            _wait(wait_for, request)
            request.checkpoint()
            if failure:
                raise failure
            replay.deliver(request)
        finally:
            shaped.idle.append(replay)

    def _replay_for(self, shaped: _Specialisation, request: Request) -> Replay:
        """Recording one is slow, so it is kept even if the run has been stopped meanwhile."""
        try:
            replay = shaped.idle.pop()
        except IndexError:
            replay = Replay(self._device, self._heap, shaped.listing)
        try:
            request.checkpoint()
        except Error:
            shaped.idle.append(replay)
            raise
        return replay

    def _for(self, request: Request) -> _Specialisation:
        shapes = [slot.shape for slot in request.inputs]
        values = {
            index: None if shapes[at] is None else np.array(request.inputs[at].read())
            for at, index in enumerate(self._graph.inputs)
            if shapes[at] is None or at in self._deciding
        }
        return self._specialised(shapes, values)

    def close(self) -> None:
        self._known.clear()
        self._heap.driver.collect()


def _wait(fences: Sequence[Fence], request: Request) -> None:
    if not fences:
        return
    gate = all_of(fences)

    def stop(fence: Fence) -> None:
        gate.settle(fence.error)

    request.stop.add_callback(stop)
    try:
        gate.wait_sync()
    finally:
        request.stop.remove_callback(stop)
