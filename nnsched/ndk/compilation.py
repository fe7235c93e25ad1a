"""A compilation is being set up, and then is finished, whether or not that succeeded."""

import ctypes
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from nnsched.core.errors import BadStateError, require
from nnsched.core.levels import Feature, FeatureLevel
from nnsched.core.policy import ExecutionPreference, Priority
from nnsched.graph.types import TensorType
from nnsched.model.nnapi import tensor_type
from nnsched.ndk import device
from nnsched.ndk.codes import TOKEN_BYTES
from nnsched.ndk.handles import Handled
from nnsched.ndk.model import Model
from nnsched.runtime.io.tensors import TensorInfo
from nnsched.runtime.net import Net
from nnsched.runtime.options import RunOptions, member

Side = Literal["input", "output"]


class Compilation(Handled):
    def __init__(self, model: Model, devices: Sequence[device.Device] | None = None) -> None:
        self._devices = None if devices is None else device.distinct(devices)
        model.graph()
        self._model: Model | None = model
        self.declared: dict[Side, list[TensorType]] = {
            "input": [tensor_type(model.operands[index]) for index in model.inputs],
            "output": [tensor_type(model.operands[index]) for index in model.outputs],
        }
        """Arguments are held against these. The net may know more of an output's shape than was declared."""
        self.options: RunOptions = {}
        """Those that its executions start with."""
        self._preference = ExecutionPreference.FAST_SINGLE_ANSWER
        self._timeout: float | None = None
        self._cache: Path | None = None
        self._net: Net | None = None

    def set_preference(self, preference: int) -> None:
        self._require_unfinished()
        self._preference = member(ExecutionPreference, preference)

    def set_priority(self, priority: int) -> None:
        self._require_unfinished()
        self.options["priority"] = member(Priority, priority)

    def set_timeout(self, nanoseconds: int) -> None:
        self._require_unfinished()
        self._timeout = self.timeout_of(nanoseconds)

    def set_caching(self, folder: str, token: int) -> None:
        self._require_unfinished()
        self._cache = Path(folder, ctypes.string_at(token, TOKEN_BYTES).hex())

    def finish(self) -> None:
        model, self._model = self._require_unfinished(), None
        self._net = device.runtime().compile_sync(
            model.runnable(),
            devices=self._devices,
            placement="android",
            preference=self._preference,
            timeout=self._timeout,
            cache=self._cache,
        )

    def free(self) -> None:
        if self._net:
            self._net.close()

    @property
    def net(self) -> Net:
        if self._net is None:
            raise BadStateError(f"the compilation {'is not finished' if self._model else 'has failed'}")
        return self._net

    def port(self, side: Side, index: int) -> TensorInfo:
        ports = self.net.inputs if side == "input" else self.net.outputs
        require(0 <= index < len(ports), f"there is no {side} {index}")
        return ports[index]

    def require_single(self) -> FeatureLevel:
        """The level of its one device."""
        devices = self._devices or []
        require(len(devices) == 1, "this needs a compilation that was created for exactly one device")
        return devices[0].feature_level

    def timeout_of(self, nanoseconds: int) -> float | None:
        """In seconds. A device that knows nothing of deadlines is given none."""
        heeded = Feature.SCHEDULING.exists_at(self.require_single())
        return nanoseconds / 1e9 if nanoseconds and heeded else None

    def _require_unfinished(self) -> Model:
        if self._model is None:
            raise BadStateError("the compilation is already finished")
        return self._model


class Burst(Handled):
    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.stream = compilation, compilation.net.burst()
        self.busy = threading.Lock()
        """Taken before an execution is launched, so that one which is refused can be launched again."""

    def free(self) -> None:
        if self.busy.locked():
            raise BadStateError("the burst is busy")
        self.stream.close()
