"""A GPU's memory: allocations, pinned host memory, weights, and the tensors that stay between runs."""

import threading
import weakref
from collections import defaultdict
from typing import Any, Self

import numpy as np

from nnsched.core.errors import Error, ResultCode, require
from nnsched.devices.cuda import dlpack
from nnsched.devices.cuda.dlpack import Span
from nnsched.devices.cuda.driver import Driver, Handle
from nnsched.devices.interface import Device, DeviceBuffer
from nnsched.graph.types import Array, Extents, TensorType
from nnsched.kernels.lowering.constants import Constant


class Heap:
    """Its methods are called inside `with driver:`."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self._lock = driver, threading.Lock()
        self._spare = defaultdict[int, list[Handle]](list)
        self._constants = weakref.WeakKeyDictionary[Constant, Handle]()
        self._transfers, self._arrivals = driver.stream(), driver.stream()

    def allocate(self, size: int) -> Handle:
        try:
            return self.driver.make("cuMemAlloc", "cuMemFree", size or 1)
        except Error as error:
            if error.code is not ResultCode.OUT_OF_MEMORY:
                raise
        self.trim()
        return self.driver.make("cuMemAlloc", "cuMemFree", size or 1)

    def trim(self) -> None:
        self._spare.clear()
        self.driver.collect()

    def pinned(self, dtype: np.dtype[Any], shape: Extents) -> Array:
        """Host memory that the GPU reaches at the same address."""
        size, flags = int(np.prod(shape)) * dtype.itemsize, self.driver.api.CU_MEMHOSTALLOC_DEVICEMAP
        block = self.driver.make("cuMemHostAlloc", "cuMemFreeHost", size or 1, flags)
        return np.asarray(Span(int(block), dtype, shape, block))

    def transfer(self, to: int, source: int, size: int, after: Handle | None = None) -> None:
        if after:
            self.driver.call("cuEventSynchronize", after.value)
        self.driver.copy(to, source, size, self._transfers)
        self.driver.call("cuStreamSynchronize", self._transfers.value)

    def constant(self, constant: Constant) -> int:
        """Its copy lives as long as it does."""
        with self._lock:
            if constant not in self._constants:
                block = self.allocate(constant.data.nbytes)
                self.transfer(int(block), constant.data.ctypes.data, constant.data.nbytes)
                self._constants[constant] = block
            return int(self._constants[constant])

    def buffer(self, device: Device, type_: TensorType) -> "CudaBuffer":
        size = 1 << (type_.nbytes - 1).bit_length()
        try:
            block = self._spare[size].pop()
        except IndexError:
            block = self.allocate(size)
        buffer = CudaBuffer(device, self, Span(int(block), type_.dtype, type_.extents, block))
        buffer.recycling = weakref.finalize(buffer, self._recycle, size, block)
        return buffer

    def _recycle(self, size: int, block: Handle) -> None:
        if self.driver.is_busy:
            self._spare[size].append(block)

    def adopted(self, device: Device, tensor: Any) -> "CudaBuffer":
        """The producer makes a stream of ours wait for its own work, and an event passes that on."""
        span, ready = dlpack.imported(tensor.__dlpack__(stream=int(self._arrivals))), self.driver.event()
        self.driver.call("cuEventRecord", ready.value, self._arrivals.value)
        return CudaBuffer(device, self, span, ready)


class CudaBuffer(DeviceBuffer):
    recycling: "weakref.finalize[..., CudaBuffer] | None" = None

    def __init__(self, device: Device, heap: Heap, span: Span, ready: Handle | None = None) -> None:
        """`ready` is an event that must pass before the tensor is touched."""
        super().__init__(device, span.dtype, span.shape)
        self._heap, self._span, self.address, self.ready = heap, span, span.address, ready

    def read(self, into: Array) -> None:
        direct = into.flags.c_contiguous and into.flags.writeable
        host = self._checked(into) if direct else np.empty(self.shape, self.dtype)
        with self._heap.driver:
            self._heap.transfer(host.ctypes.data, self.address, self.nbytes, self.ready)
        if not direct:
            into[...] = host

    def write(self, array: Array) -> None:
        host = np.ascontiguousarray(self._checked(array))
        with self._heap.driver:
            self._heap.transfer(self.address, host.ctypes.data, self.nbytes, self.ready)

    def _checked(self, array: Array) -> Array:
        require(
            array.nbytes == self.nbytes, f"the array has {array.nbytes} bytes, and the tensor {self.nbytes}"
        )
        return array

    def overlaps(self, other: Self) -> bool:
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._heap.driver.index

    def __dlpack__(self, **options: Any) -> object:
        """A result is complete before anyone sees it, so the consumer's stream has nothing to wait for."""
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError(
                "a tensor on the GPU is exported only in place; np.asarray copies it to the host"
            )
        if self.ready:
            with self._heap.driver as driver:
                driver.call("cuEventSynchronize", self.ready.value)
        if self.recycling:  # The consumer's kernels may outlive its tensor. Only freeing waits for them.
            self.recycling.detach()
        return dlpack.exported(self._span, self._heap.driver.index, options.get("max_version"))
