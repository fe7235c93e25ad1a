"""A listing as a CUDA graph, with the memory and streams that one run at a time needs."""

from collections.abc import Sequence

import numpy as np

from nnsched.core.errors import BadDataError, Error, InsufficientSizeError
from nnsched.core.policy import Priority
from nnsched.devices.cuda.driver import Handle
from nnsched.devices.cuda.memory import CudaBuffer, Heap
from nnsched.devices.interface import Device, Request, Slot
from nnsched.graph.types import Array, TensorType
from nnsched.kernels.cuda.assembler import STATUS, Listing, Port, resolved
from nnsched.kernels.simd.records import BUFFER_SHIFT

_URGENCY = {Priority.LOW: 0.0, Priority.MEDIUM: 0.5, Priority.HIGH: 1.0}
_PIECE_BYTES = 1 << 20
"""An input crosses in pieces, each while the host stages the next."""


class Replay:
    """Each has its own streams, so one's copies overlap another's kernels. Use it inside `with driver:`."""

    def __init__(self, device: Device, heap: Heap, listing: Listing) -> None:
        self._device, self._driver, self._listing = device, heap.driver, listing
        self._bins = [heap.allocate(size) for size in listing.bins]
        self._status = heap.pinned(np.dtype(np.int32), ())
        self._status[...] = 0
        self._starts = {
            0: 0,
            STATUS >> BUFFER_SHIFT: self._status.ctypes.data,
            **{buffer: int(self._bins[at]) + offset for buffer, (at, offset) in listing.places.items()},
            **{buffer: heap.constant(each) for buffer, each in listing.constants.items()},
        }
        ports = filter(None, (*listing.inputs, *listing.outputs))
        self._staged = {id(port): heap.pinned(port.type.dtype, port.type.extents) for port in ports}
        self._streams = {priority: self._driver.stream(urgency) for priority, urgency in _URGENCY.items()}
        self._clocks = [self._driver.event(timed=True) for _ in range(2)]
        self._graph, self.done = self._recorded(), self._driver.event()

    def _recorded(self) -> Handle:
        """Node by node, since any thread that synchronises the GPU would spoil a stream's capture."""
        driver, last = self._driver, list[object]()
        graph = driver.make("cuGraphCreate", "cuGraphDestroy", 0)
        for launch in self._listing.launches:
            words = np.frombuffer(launch.kernel.packed(launch.arguments(self._starts)), np.uint64)
            pointers = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
            node = driver.api.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.kernelParams = driver.function(launch.kernel), pointers.ctypes.data
            node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = launch.kernel.threads, 1, 1
            last = [driver.call("cuGraphAddKernelNode", graph.value, last, len(last), node)]
        return driver.make("cuGraphInstantiate", "cuGraphExecDestroy", graph.value, 0)

    def launch(self, request: Request, after: Sequence[Handle]) -> None:
        """Queues the whole run behind those events, and then `done`."""
        driver, stream = self._driver, self._streams[request.priority]
        buffers = [self._buffer(slot) for slot in (*request.inputs, *request.outputs)]
        try:
            for event in (*after, *(each.ready for each in buffers if each and each.ready)):
                driver.call("cuStreamWaitEvent", stream.value, event.value, 0)
            for slot, port in zip(request.inputs, self._listing.inputs, strict=True):
                if port:
                    self._send(slot, port, stream)
            if request.timed:
                driver.call("cuEventRecord", self._clocks[0].value, stream.value)
            if self._listing.launches:
                driver.call("cuGraphLaunch", self._graph.value, stream.value)
            if request.timed:
                driver.call("cuEventRecord", self._clocks[1].value, stream.value)
            for slot, port in zip(request.outputs, self._listing.outputs, strict=True):
                self._fetch(slot, port, stream)
            driver.call("cuEventRecord", self.done.value, stream.value)
        except Exception:
            driver.api.cuStreamSynchronize(stream.value)  # What was queued still uses the request's buffers.
            raise

    def _buffer(self, slot: Slot) -> CudaBuffer | None:
        buffer = slot.on(self._device)
        return buffer if isinstance(buffer, CudaBuffer) else None

    def goes_to_host(self, slot: Slot) -> bool:
        return slot.array is not None or not self._buffer(slot)

    def _send(self, slot: Slot, port: Port, stream: Handle) -> None:
        address, size = resolved(port.address, self._starts), port.type.nbytes
        if buffer := self._buffer(slot):
            self._driver.copy(address, _address_of(buffer, port.type), size, stream)
            return
        source, staged = _bytes_of(np.asarray(slot.array)), _bytes_of(self._staged[id(port)])
        for start in range(0, size, _PIECE_BYTES):
            piece = staged[start : start + _PIECE_BYTES]
            piece[:] = source[start : start + _PIECE_BYTES]
            self._driver.copy(address + start, piece.ctypes.data, len(piece), stream)

    def _fetch(self, slot: Slot, port: Port, stream: Handle) -> None:
        address, size = resolved(port.address, self._starts), port.type.nbytes
        if buffer := self._buffer(slot):
            self._driver.copy(_address_of(buffer, port.type), address, size, stream)
        if self.goes_to_host(slot):
            self._driver.copy(self._staged[id(port)].ctypes.data, address, size, stream)

    def wait(self, request: Request) -> Error | None:
        """Sleeps until the GPU is done, and gives what a kernel found wrong with the data."""
        self._driver.call("cuEventSynchronize", self.done.value)
        if request.timed:
            milliseconds = self._driver.call("cuEventElapsedTime", *(each.value for each in self._clocks))
            request.hardware_seconds = milliseconds / 1000
        failure, self._status[...] = int(self._status), 0
        return BadDataError(self._listing.failures[failure - 1]) if failure else None

    def deliver(self, request: Request) -> None:
        for slot, port in zip(request.outputs, self._listing.outputs, strict=True):
            if not self._buffer(slot):
                slot.fill(self._staged[id(port)])
            elif slot.array is not None:
                slot.array[...] = self._staged[id(port)]


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _address_of(buffer: CudaBuffer, type_: TensorType) -> int:
    if (buffer.shape, buffer.dtype) != (type_.shape, type_.dtype):
        message = f"{type_} does not fit a buffer of {buffer.dtype}{list(buffer.shape)}"
        raise InsufficientSizeError(message)
    return buffer.address
