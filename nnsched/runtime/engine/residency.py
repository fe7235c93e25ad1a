"""Which tensors may stay in a device's memory during a run, and the moving of those that may not."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from nnsched.core.fence import Fence
from nnsched.devices.interface import Device, DeviceBuffer, Slot, may_hold
from nnsched.graph.types import TensorType
from nnsched.plan.layout import Layout
from nnsched.plan.partition import Partition, Step
from nnsched.runtime.engine.run import Frame
from nnsched.runtime.health.fallback import FallbackDevices
from nnsched.runtime.io.buffers import reserve


class Residency:
    """Knows which device writes each tensor of a partition, and which read it. `None` means the host."""

    def __init__(self, partition: Partition, fallback: FallbackDevices) -> None:
        self._graph, self._monitor = partition.graph, fallback.monitor
        self._background = fallback.background
        self._writers: dict[int, Device | None] = {}
        self._readers = defaultdict[int, set[Device | None]](set)
        for stage in partition.stages:
            user = stage.device if isinstance(stage, Step) else None
            self._writers |= dict.fromkeys(stage.outputs, user)
            for index in stage.inputs:
                self._readers[index].add(user)
        outputs = self._graph.outputs
        for at, index in enumerate(outputs):
            if index not in self._writers or index in outputs[:at]:  # The runtime copies it.
                self._readers[index].add(None)
                self._writers[index] = None
        self.keepers = {at: each for at, each in self._writers.items() if each and each.keeps_tensors}
        """The writer of each tensor that the device would rather keep in its own memory."""

    def keep_temporaries(self, slots: Mapping[int, Slot], layout: Layout) -> bool:
        """Leaves each on its device if that reads it again, and on the host only if another does."""
        kept = False
        for index, device in self.keepers.items():
            wanted = index in layout.temporaries and device in self._readers[index]
            if wanted and (buffer := self._buffer_for(index, layout.types[index])):
                slots[index].buffer, kept = buffer, True
                if self._readers[index] == {device}:
                    slots[index].array, slots[index].padding = None, 0
        return kept

    def keep_pending(self, outputs: Sequence[Slot], given: Container[int], layout: Layout) -> None:
        """Leaves a copy of each output on its device, for a run that follows. The caller gets an array."""
        for at, (slot, index) in enumerate(zip(outputs, self._graph.outputs, strict=False)):
            if at not in given and index in self.keepers and (room := layout.outputs[at]):
                reserve(slot, room)
                slot.buffer = self._buffer_for(index, layout.types[index])

    def keep_carried(self, outputs: Sequence[Slot], pairs: Mapping[int, int], layout: Layout) -> None:
        """Leaves each output on its device alone, if that is its only reader, now and as the next input."""
        for at, to in pairs.items():
            index = self._graph.outputs[at]
            readers = self._readers[index] | self._readers[self._graph.inputs[to]]
            if index in self.keepers and layout.outputs[at] and readers == {self.keepers[index]}:
                outputs[at].buffer = self._buffer_for(index, layout.types[index])

    def _buffer_for(self, index: int, type_: TensorType) -> DeviceBuffer | None:
        """A device in doubt gets none, since what is only there cannot be had for a fallback."""
        device = self.keepers[index]
        if may_hold(device) and type_.size and self._monitor.devices[device].state == "well":
            with suppress(Exception):  # The host serves as well, only slower.
                return device.allocate(type_)
        return None

    def reroute(self, frame: Frame, walk: Callable[[Frame], None]) -> bool:
        """Walks the frame by way of the host, if a tensor is on a device that is not its only user."""
        for index, slot in zip(self._graph.outputs, frame.outputs, strict=True):
            if slot.array is not None and slot.buffer and slot.buffer.device is not self._writers[index]:
                slot.buffer = None  # A fallback writes the array alone.
        reads = self._misplaced(self._graph.inputs, frame.inputs, writers={})
        writes = self._misplaced(self._graph.outputs, frame.outputs, self._writers)
        if not reads and not writes:
            return False
        results = {at: np.empty(buffer.shape, buffer.dtype) for at, buffer in writes.items()}
        outputs = [Slot(results[at]) if at in writes else slot for at, slot in enumerate(frame.outputs)]
        inputs, computed = list(frame.inputs), Fence()

        def fetch() -> None:
            for at in reads:
                inputs[at] = Slot(inputs[at].read())
            walk(frame._replace(inputs=inputs, outputs=outputs, gate=(), done=computed))

        def store() -> None:
            for at, buffer in writes.items():
                buffer.write(results[at])
            frame.done.settle(None)

        self._in_background(frame, [computed], store)
        self._in_background(frame, frame.gate, fetch)
        return True

    def _misplaced(
        self, indices: Sequence[int], slots: Sequence[Slot], writers: Mapping[int, Device | None]
    ) -> dict[int, DeviceBuffer]:
        return {
            at: buffer
            for at, (index, slot) in enumerate(zip(indices, slots, strict=True))
            if slot.array is None and (buffer := slot.buffer)
            if {*self._readers.get(index, ()), writers.get(index, buffer.device)} != {buffer.device}
        }

    def _in_background(self, frame: Frame, waits: Sequence[Fence], action: Callable[[], None]) -> None:
        """Transfers block, and the thread that comes here may be an event loop's."""
        run, start = frame.run, self._background.start
        run.then(waits, partial(start, lambda _: run.then((), action, frame.done)), frame.done)
