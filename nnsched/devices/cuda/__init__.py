"""An NVIDIA GPU as a device. Only making one loads the driver."""

import threading
from collections.abc import Sequence
from typing import Any

from nnsched.core.errors import Error, require
from nnsched.core.numbers import plain_number
from nnsched.devices.blocking import BlockingDevice, WorkQueue
from nnsched.devices.capabilities import DEFAULT_CAPABILITIES, Capability, PrepareOptions
from nnsched.devices.cuda import dlpack
from nnsched.devices.cuda.costs import measured_costs
from nnsched.devices.cuda.driver import Driver
from nnsched.devices.cuda.memory import Heap
from nnsched.devices.cuda.step import CudaStep
from nnsched.devices.interface import DeviceBuffer, DeviceType, PreparedStep
from nnsched.graph.graph import Graph
from nnsched.graph.types import TensorType
from nnsched.kernels.cuda.lowering import objections
from nnsched.memory.packing import strategy_for

_RUNS_IN_FLIGHT = 8
"""Each has a thread, which sleeps until its event has passed."""


class CudaDevice(BlockingDevice):
    """One GPU. If there is none, making it raises an `Error` with UNAVAILABLE_DEVICE that says why."""

    type = DeviceType.GPU
    capabilities = DEFAULT_CAPABILITIES | Capability.EXTERNALLY_MANAGED_MEMORY | Capability.MULTI_AXIS_PACKING
    stops_promptly = True  # No kernel loops on its data, so a graph that has been launched soon ends.
    keeps_tensors = True

    def __init__(self, index: int = 0) -> None:
        """It blocks while it measures its costs."""
        index = plain_number(index)
        require(
            isinstance(index, int) and index >= 0, f"a GPU's index is a whole number from 0, not {index!r}"
        )
        super().__init__(f"cuda{index or ''}")
        self.queue = WorkQueue(self.name, threads=_RUNS_IN_FLIGHT)
        self._lock, self._users = threading.Lock(), 0
        with Driver(index) as self._driver:
            self._heap = Heap(self._driver)
        self.version = f"{self._driver.model}, driver {self._driver.version}"
        self.costs = measured_costs(self)

    def supports(self, graph: Graph) -> Sequence[str | None]:
        return objections(graph)

    def prepare(self, graph: Graph, options: PrepareOptions) -> PreparedStep:
        return CudaStep(self, self._heap, graph, options.packing or strategy_for(multi_axis=True))

    def allocate(self, type_: TensorType) -> DeviceBuffer | None:
        """On a GPU that is full or lost, the tensor stays on the host. The step then reports the failure."""
        try:
            with self._driver:
                return self._heap.buffer(self, type_)
        except Error:
            return None

    def adopt(self, tensor: Any) -> DeviceBuffer | None:
        if tuple(tensor.__dlpack_device__()) != (dlpack.CUDA, self._driver.index):
            return None
        with self._driver:
            return self._heap.adopted(self, tensor)

    def open(self) -> None:
        super().open()
        with self._lock:
            self._users += 1
            self._driver.is_busy = True

    def close(self) -> None:
        super().close()
        with self._lock:
            self._users -= 1
            self._driver.is_busy = self._users > 0
        self._heap.trim()
