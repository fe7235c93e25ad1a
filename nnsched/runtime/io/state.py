"""What a burst carries from one run to the next, and the claim that keeps its runs apart."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from nnsched.core.errors import BadDataError, BadStateError, concerning, require
from nnsched.graph.types import Array
from nnsched.runtime.io.arguments import Ports
from nnsched.runtime.io.memory import Memory
from nnsched.runtime.io.tensors import TensorInfo


class Claim:
    """Lets one run at a time use a burst or a binding. The run's caller resets `holder` when it returns."""

    def __init__(self, refusal: str) -> None:
        self.holder: object = None
        self.refusal, self._lock = refusal, threading.Lock()

    def take(self, run: object) -> None:
        with self._lock:
            if self.holder is None:
                self.holder = run
                return
        raise BadStateError(self.refusal)


class BurstState:
    """A run takes its `claim`, reads it, and commits to it only by succeeding."""

    def __init__(self, ports: Ports, carry: Mapping[str, str]) -> None:
        require(isinstance(carry, Mapping), "carry must be a dict from output names to input names")
        inputs, outputs = ports.inputs, ports.outputs
        with concerning("carry goes from an output's name to an input's"):
            self._sources = {inputs.position(to): outputs.position(source) for source, to in carry.items()}
        require(len(self._sources) == len(carry), "carry feeds two outputs to one input")
        for to, source in self._sources.items():
            given, taken = outputs[source], inputs[to]
            if (given.dtype, given.type.quantization) != (taken.dtype, taken.type.quantization):
                raise BadDataError(f"output {given} cannot be carried to input {taken}: their types differ")
            ports.checker.check_shape(to, given.shape)
        self._output_count = len(outputs)
        self.variables: Sequence[Array] = ports.initial_state
        self.inputs: Mapping[int, Array | None] = {to: _zeros(inputs[to]) for to in self._sources}
        """The carried inputs by position, with None for one that has no value yet."""
        self.claim = Claim("this burst is busy; give each stream a burst of its own")

    def commit(self, results: Sequence[Array]) -> None:
        """`results` are a run's outputs, and then the next values of the model's variables."""
        inputs = {to: _copy_of(results[at]) for to, at in self._sources.items()}
        self.variables, self.inputs = results[self._output_count :], inputs


def _copy_of(output: object) -> Array:
    """A result is the caller's to change, so the burst needs a copy."""
    require(isinstance(output, np.ndarray | Memory), "a carried output cannot go to a DLPack tensor")
    return np.array(output)


def _zeros(info: TensorInfo) -> Array | None:
    return np.full(info.type.extents, info.zero_point, info.dtype) if info.type.is_static else None
