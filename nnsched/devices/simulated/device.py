"""A device that gives real results behind the limits and delays of one generation of drivers."""

import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

from nnsched.core.errors import Error, require
from nnsched.core.levels import Feature
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cache import CacheEntry
from nnsched.devices.capabilities import PrepareOptions
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.interface import DeviceBuffer, DeviceType, PreparedStep
from nnsched.devices.levels import beyond_level
from nnsched.devices.simulated.faults import FaultInjector, Faults, Phase, dead
from nnsched.devices.simulated.step import SimulatedBuffer, SimulatedStep, Simulation
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array, TensorType
from nnsched.memory.packing import pack_multi_axis
from nnsched.memory.pages import address_of


class SimulatedDevice(Simulation):
    """`profile` is a stock one, such as "hidl-1.0", "aidl-4" or "armnn-cl", or a TOML file's path.

    `name` replaces the profile's, so that two devices can share one.
    """

    transferred_bytes = 0
    """What its runs have moved to or from it. Its own memory, and a buffer that it imported, move nothing."""
    compilations = cache_hits = 0
    """How many steps it has compiled, and how many it has found in a compilation cache instead."""

    def __init__(self, profile: str | os.PathLike[str], *, name: str | None = None) -> None:
        from nnsched.devices.simulated.profile import load_profile  # pydantic is slow to import.

        self.profile = load_profile(profile)
        require(name is None or (isinstance(name, str) and name), f"a device cannot be called {name!r}")
        super().__init__(name or self.profile.name)
        self.feature_level, self.costs = self.profile.feature_level, self.profile.costs
        tells_of_itself = Feature.SELF_DESCRIPTION.exists_at(self.feature_level)
        self.type = DeviceType[self.profile.type.upper()] if tells_of_itself else DeviceType.UNKNOWN
        self.version = self.profile.version if tells_of_itself else "UNKNOWN"
        self.capabilities, self.preference = self.profile.capabilities, self.profile.preference
        self._imported = WeakValueDictionary[tuple[int, int], Array]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._cpu = CpuDevice(threads=1)
        self._injector = FaultInjector(Faults())
        self.faults = self.profile.faults

    @property
    def faults(self) -> Faults:
        """Setting them, from any thread, starts their counts anew and ends any hang."""
        return self._injector.faults

    @faults.setter
    def faults(self, faults: Faults) -> None:
        require(isinstance(faults, Faults), f"faults must be a Faults(...), not {faults!r}")
        self.stops_promptly = not faults.hangs
        self.deaths += faults.die is True  # Even if nobody calls before it returns.
        dismissed, self._injector = self._injector, FaultInjector(faults)
        dismissed.dismiss()

    def suffer(self, phase: Phase, *, may_hang: bool = True) -> bool:
        """Raises or blocks as its faults say. Returns whether it hung."""
        injector = self._injector
        if injector.strikes("die"):
            self.deaths += 1
            raise dead("its driver has died (simulated)")
        hung = may_hang and injector.hang(phase)
        if injector.strikes(f"fail_{phase}"):
            raise Error(f"a simulated failure to {'answer' if phase == 'query' else phase}")
        return hung

    def open(self) -> None:
        self._cpu.open()
        super().open()

    def close(self) -> None:
        self._injector.dismiss()
        self._closed.set()
        super().close()
        self._injector, self._closed = FaultInjector(self.faults), threading.Event()  # For the next runtime.
        self._cpu.close()

    def supports(self, graph: Graph) -> Sequence[str | None]:
        self.suffer("query")
        boasts = self.faults.claim_everything
        return [None if boasts else self._refusal(graph, operation) for operation in graph.operations]

    def prepare(self, graph: Graph, options: PrepareOptions) -> PreparedStep:
        self.suffer("prepare")
        self._compile(
            graph, options.cache if Feature.COMPILATION_CACHE.exists_at(self.feature_level) else None
        )
        if not Feature.EXECUTION_PREFERENCE.exists_at(self.feature_level):
            options = replace(options, preference=ExecutionPreference.FAST_SINGLE_ANSWER)
        options = replace(options, packing=options.packing or pack_multi_axis, cache=None)
        return SimulatedStep(self, graph, self._cpu.prepare(graph, options))

    def _compile(self, graph: Graph, cache: CacheEntry | None) -> None:
        """The driver's own part. An entry holds the limits that the graph passed, as those may change."""
        listed, barred = self.profile.operations, self.profile.except_operations
        limits = repr((None if listed is None else sorted(listed), sorted(barred))).encode()
        if cache is not None and cache.load() == limits:
            with self._lock:
                self.cache_hits += 1
            return
        for operation in graph.operations:
            if reason := self._refusal(graph, operation):
                raise Error(f"{self.name} cannot run {operation.origin}: {reason}")
        self._closed.wait(self.profile.compile_seconds)
        with self._lock:
            self.compilations += 1
        if cache is not None:
            cache.store(limits)

    def allocate(self, type_: TensorType) -> DeviceBuffer | None:
        return SimulatedBuffer(self, type_) if Feature.DEVICE_MEMORY.exists_at(self.feature_level) else None

    def import_buffer(self, buffer: Array) -> None:
        self._imported[address_of(buffer), buffer.nbytes] = buffer

    def transfer(self, arrays: Iterable[Array]) -> int:
        """How many of the arrays' bytes must be moved to or from the device."""
        moved = sum(each.nbytes for each in arrays if (address_of(each), each.nbytes) not in self._imported)
        with self._lock:
            self.transferred_bytes += moved
        return moved

    def _refusal(self, graph: Graph, operation: Operation) -> str | None:
        level, kind, listed = self.feature_level, operation.kind, self.profile.operations
        if reason := beyond_level(graph, operation, level):
            return reason
        if kind in self.profile.except_operations or not (listed is None or kind in listed):
            return f"its profile leaves out {kind}"
        sized = all(type_.is_static for type_ in graph.types(operation.outputs))
        if not Feature.DYNAMIC_OUTPUTS.exists_at(level) and not sized:
            return Feature.DYNAMIC_OUTPUTS.refusal(level)
        inner = ((each, self._refusal(sub, each)) for sub in operation.subgraphs for each in sub.operations)
        return next((f"inside it, {each.origin}: {reason}" for each, reason in inner if reason), None)
