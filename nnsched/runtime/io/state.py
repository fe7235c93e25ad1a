"""What a burst carries from one run to the next."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from nnsched.core.errors import BadDataError, BadStateError, concerning, require
from nnsched.graph.types import Array
from nnsched.runtime.io.arguments import Ports
from nnsched.runtime.io.memory import Memory
from nnsched.runtime.io.tensors import TensorInfo


class BurstState:
    """One run at a time claims it, reads it, and commits to it only by succeeding."""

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
        self._carried: tuple[Sequence[Array], Mapping[int, Array | None]] | None = (
            ports.initial_state,
            {to: _zeros(inputs[to]) for to in self._sources},
        )
        self._output_count, self._lock = len(outputs), threading.Lock()
        self.claimant: object = None
        """The run that has claimed it. That run's caller resets this, however the run ends."""

    def claim(self, run: object) -> tuple[Sequence[Array], Mapping[int, Array | None]]:
        """Returns the model's variables, and by position the carried inputs, of which some may be None."""
        with self._lock:
            if self.claimant is not None:
                raise BadStateError("this burst is busy; give each stream a burst of its own")
            self.claimant = run
        if (carried := self._carried) is None:
            raise BadStateError("this burst is closed")
        return carried

    def commit(self, results: Sequence[Array]) -> None:
        """`results` are a run's outputs, and then the next values of the model's variables."""
        inputs = {to: _copy_of(results[at]) for to, at in self._sources.items()}
        if self._carried is not None:
            self._carried = results[self._output_count :], inputs

    def close(self) -> None:
        self._carried = None


def _copy_of(output: object) -> Array:
    """A result is the caller's to change, so the burst needs a copy."""
    require(isinstance(output, np.ndarray | Memory), "a carried output cannot go to a DLPack tensor")
    return np.array(output)


def _zeros(info: TensorInfo) -> Array | None:
    return np.full(info.type.extents, info.zero_point, info.dtype) if info.type.is_static else None
