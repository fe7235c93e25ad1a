"""A device that gives real results behind the limits and delays of one generation of drivers."""

import os
from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.errors import Error, require
from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.blocking import BlockingDevice
from nnsched.devices.capabilities import PrepareOptions
from nnsched.devices.cpu import CpuDevice
from nnsched.devices.faults import Faults, Phase, Saboteur, dead
from nnsched.devices.interface import DeviceType, PreparedStep
from nnsched.devices.levels import beyond_level, lacks
from nnsched.devices.simulated_step import SimulatedStep
from nnsched.graph.graph import Graph, Operation
from nnsched.memory.packing import pack_multi_axis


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
        return SimulatedStep(self, graph, self._cpu.prepare(graph, replace(options, packing=pack_multi_axis)))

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
