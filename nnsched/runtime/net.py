"""A compiled model, and a stream of its runs."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self, Unpack

import numpy as np

from nnsched.core.errors import BadDataError, BadStateError, concerning, require
from nnsched.graph.types import Array
from nnsched.runtime.binding import Binding
from nnsched.runtime.buffers import Buffers, allocate
from nnsched.runtime.domains import Memory
from nnsched.runtime.execution import Execution
from nnsched.runtime.extras import Token
from nnsched.runtime.importing import pre_import
from nnsched.runtime.launcher import Launcher, Outcome
from nnsched.runtime.options import RunOptions
from nnsched.runtime.repetition import Carried
from nnsched.runtime.tensors import Result, TensorInfo


class Net:
    """Made by `Runtime.compile`. Any number of tasks and threads may run it at once.

    Inputs are given in the model's order or as one dict by name. Each is an array, a Python scalar,
    a pending output, a `Region`, a `Memory`, a DLPack tensor, or None to omit it. `RunOptions` lists
    the options.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.name, self.plan = launcher.name, launcher.plan
        self.inputs, self.outputs = launcher.inputs, launcher.outputs

    async def run(self, *inputs: object, **options: Unpack[RunOptions]) -> Result:
        """Borrows the inputs until it ends, and waits if the queue is full.

        Cancelling it stops the work. However it ends, no device touches the caller's memory again.
        """
        return (await self._launcher.run(inputs, self._launcher.initial, options))[0]

    def run_sync(self, *inputs: object, **options: Unpack[RunOptions]) -> Result:
        return self._launcher.run_sync(inputs, self._launcher.initial, options)[0]

    def start(self, *inputs: object, **options: Unpack[RunOptions]) -> Execution:
        """Returns at once, or raises RESOURCE_EXHAUSTED_TRANSIENT if the queue is full.

        Inputs that are plain arrays are copied. Buffers from `allocate`, all other kinds of input,
        and `out` are borrowed until the execution's fence signals.
        """
        return self._launcher.start(inputs, options)

    def bind(self, *inputs: object, out: object = None) -> Binding:
        """Checks the arguments once, for any number of runs. It borrows them and copies nothing."""
        return Binding(self._launcher, self._launcher.bind(inputs, out))

    def allocate(self) -> Buffers:
        """Zeroed arrays for all inputs and outputs, in one pool of shared memory laid out as they prefer."""
        with concerning(self.name):
            buffers = allocate(self.inputs, self.outputs)
            pre_import(self.plan, buffers.inputs, buffers.outputs)
        return buffers

    def burst(self, carry: Mapping[str, str] | None = None) -> "Burst":
        """A stream of runs that keeps the model's variables, and feeds outputs back to the inputs named."""
        with concerning(self.name):
            self._launcher.admission.require_open()
            return Burst(self._launcher, {} if carry is None else carry)

    async def aclose(self) -> None:
        """Refuses new runs, waits for those in flight, and frees the model, even if this is cancelled."""
        self._launcher.admission.close()
        await self._launcher.freed

    def close(self) -> None:
        self._launcher.admission.close()
        self._launcher.freed.wait_sync()

    def __repr__(self) -> str:
        return f"<Net {self.name!r} on {', '.join(step.device.name for step in self.plan.steps)}>"


class Burst:
    """Runs one at a time. A run that fails or is cancelled leaves the state as it was.

    A carried input starts at zero and is left out of the arguments; giving it sets it for that run.
    """

    def __init__(self, launcher: Launcher, carry: Mapping[str, str]) -> None:
        require(isinstance(carry, Mapping), "carry must be a dict from output names to input names")
        inputs, outputs = launcher.inputs, launcher.outputs
        with concerning("carry goes from an output's name to an input's"):
            self._sources = {inputs.position(to): outputs.position(source) for source, to in carry.items()}
        require(len(self._sources) == len(carry), "carry feeds two outputs to one input")
        for to, source in self._sources.items():
            given, taken = outputs[source], inputs[to]
            if (given.dtype, given.type.quantization) != (taken.dtype, taken.type.quantization):
                raise BadDataError(f"output {given} cannot be carried to input {taken}: their types differ")
            launcher.checks.check_shape(to, given.shape)
        self._launcher = launcher
        self._carried: Carried | None = Carried(
            launcher.initial.state, {to: _zeros(inputs[to]) for to in self._sources}, Token()
        )
        self._busy = threading.Lock()

    async def run(self, *inputs: object, **options: Unpack[RunOptions]) -> Result:
        """As `Net.run`."""
        with self._turn() as carried:
            return self._keep(await self._launcher.run(inputs, carried, options))

    def run_sync(self, *inputs: object, **options: Unpack[RunOptions]) -> Result:
        with self._turn() as carried:
            return self._keep(self._launcher.run_sync(inputs, carried, options))

    @contextmanager
    def _turn(self) -> Iterator[Carried]:
        if not self._busy.acquire(blocking=False):
            raise BadStateError(
                f"{self._launcher.name}: this burst is busy; give each stream a burst of its own"
            )
        try:
            if self._carried is None:
                raise BadStateError(f"{self._launcher.name}: this burst is closed")
            yield self._carried
        finally:
            self._busy.release()

    def _keep(self, outcome: Outcome) -> Result:
        result, state = outcome
        if last := self._carried:  # The copies are needed because results are the caller's to change.
            fed_back = {to: self._copy_of(result[at]) for to, at in self._sources.items()}
            self._carried = Carried(state, fed_back, last.burst)
        return result

    def _copy_of(self, output: object) -> Array:
        if not isinstance(output, np.ndarray | Memory):
            raise BadDataError(f"{self._launcher.name}: a carried output cannot go to a DLPack tensor")
        return np.array(output)

    def close(self) -> None:
        """Drops the state, and refuses further runs."""
        self._carried = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def _zeros(info: TensorInfo) -> Array | None:
    return np.full(info.type.extents, info.zero_point, info.dtype) if info.type.is_static else None
