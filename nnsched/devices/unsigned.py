"""Runs a step that was prepared in unsigned 8-bit on signed tensors, converting them as they cross."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnsched.core.fence import Fence
from nnsched.devices.interface import PreparedStep, Request, Slot
from nnsched.graph.graph import Graph
from nnsched.graph.types import Array
from nnsched.memory.pages import aligned_empty
from nnsched.model.delegate import flip_sign


def with_conversions(prepared: PreparedStep, signed: Graph, offered: Graph) -> PreparedStep:
    """`prepared` is for the offered graph, and the result for the signed one."""

    def changed(indices: Sequence[int]) -> list[int]:
        pairs = zip(signed.types(indices), offered.types(indices), strict=True)
        return [at for at, (ours, theirs) in enumerate(pairs) if ours.kind is not theirs.kind]

    inputs, outputs = changed(signed.inputs), changed(signed.outputs)
    return _UnsignedStep(prepared, inputs, outputs) if inputs or outputs else prepared


class _UnsignedStep(PreparedStep):
    """Its device is below level 30, so a request's inputs are ready when it is submitted."""

    def __init__(self, inner: PreparedStep, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._inner, self._inputs, self._outputs = inner, inputs, outputs
        self.preference, self.interpreted = inner.preference, inner.interpreted

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        inputs, outputs, done = list(request.inputs), list(request.outputs), Fence()
        for at in self._inputs:
            inputs[at] = Slot(_unsigned_copy(inputs[at].array))
        for at in self._outputs:
            outputs[at] = Slot(None if (array := outputs[at].array) is None else array.view(np.uint8))
        theirs = replace(request, inputs=inputs, outputs=outputs)

        def finish(fence: Fence) -> None:
            request.started, request.hardware_seconds = theirs.started, theirs.hardware_seconds
            for at in () if fence.error else self._outputs:
                if (result := outputs[at].array) is None:
                    continue
                if (signed := request.outputs[at].array) is None:
                    request.outputs[at].array = signed = np.empty(result.shape, np.int8)
                flip_sign(result, signed)
            done.settle(fence.error)

        self._inner.submit(theirs, wait_for).add_callback(finish)
        return done

    def close(self) -> None:
        self._inner.close()


def _unsigned_copy(signed: Array | None) -> Array | None:
    return None if signed is None else flip_sign(signed, aligned_empty(signed.shape, np.dtype(np.uint8)))
