"""Stands between a run's memory and a device that might not let go of it in time."""

from collections.abc import Sequence

import numpy as np

from nnsched.core.fence import Fence
from nnsched.devices.interface import Slot
from nnsched.graph.types import Array
from nnsched.memory.preference import round_up
from nnsched.runtime.engine.run import Run
from nnsched.runtime.io.buffers import Borrowed, Pools


class Staging:
    """Copies of one request's inputs, and room for its outputs.

    Even the run's own outputs are staged, since a device that hung may write after its fallback has.
    Only success gives the pools back, so those of a hung request are set aside until the device drops them.
    """

    def __init__(self, pools: Pools, padding: int, inputs: Sequence[Slot], outputs: Sequence[Slot]) -> None:
        self._pools, self._padding = pools, padding
        self._taken: list[Array] = []
        self.inputs: Sequence[Slot] = [Slot() if isinstance(slot, Borrowed) else slot for slot in inputs]
        self.outputs: Sequence[Slot] = [Slot() for _ in outputs]
        self._in = [pair for pair in zip(inputs, self.inputs, strict=True) if pair[0] is not pair[1]]
        self._out = list(zip(outputs, self.outputs, strict=True))
        for theirs, ours in self._out:
            self._reserve(ours, theirs)

    def _reserve(self, ours: Slot, theirs: Slot) -> None:
        if (like := theirs.array if theirs.buffer is None else theirs.buffer) is not None:
            self._taken.append(pool := self._pools.take(round_up(like.nbytes, self._padding)))
            ours.array, ours.padding = np.ndarray(like.shape, like.dtype, pool), len(pool) - like.nbytes

    def copy_in(self, run: Run, waits: Sequence[Fence]) -> Sequence[Fence]:
        """Returns what the device must wait for instead. Inputs are read once `waits` have signalled."""

        def copy() -> None:
            for theirs, ours in self._in:
                self._reserve(ours, theirs)
                if (array := theirs.read()) is not None:
                    ours.fill(array)
            copied.signal()

        copied = Fence()
        if not waits:
            copy()
            return ()
        run.then(waits, copy, copied)
        return (copied,)

    def copy_out(self, done: Fence) -> None:
        for theirs, ours in self._out:
            assert ours.array is not None
            theirs.fill(ours.array)
        self._pools.give_back(self._taken)
        done.settle(None)
