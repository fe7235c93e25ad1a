"""The weights of layers: whether a device can take them at run time, and how one that must does."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.fence import Fence
from nnsched.devices.interface import PreparedStep, Request, Slot
from nnsched.graph.graph import Graph, Operation
from nnsched.graph.types import Array
from nnsched.memory.pages import address_of, aligned_empty
from nnsched.ops.registry import signature_of


def weights_of(operation: Operation) -> dict[str, int]:
    """The tensors by their names in the signature. Only convolutions, dense and recurrent layers have any."""
    signature = signature_of(operation.kind)
    named = zip(signature.input_names, operation.inputs, strict=False)
    return {name: index for name, index in named if name in signature.weight_names and index is not None}


def late_weights(graph: Graph, operation: Operation) -> str | None:
    """Why a device without NON_CONST_WEIGHTS cannot run the operation."""
    for name, index in weights_of(operation).items():
        if graph.tensors[index].value is None:
            return f"it gets its {name} at run time, and the device lacks NON_CONST_WEIGHTS"
    inner = ((each, late_weights(sub, each)) for sub in operation.subgraphs for each in sub.operations)
    return next((f"inside it, {each.origin}: {reason}" for each, reason in inner if reason), None)


def constant_weights(graph: Graph, operations: Sequence[Operation]) -> dict[int, Array]:
    indices = (index for operation in operations for index in weights_of(operation).values())
    return {index: value for index in indices if (value := graph.tensors[index].value) is not None}


def without_weights(graph: Graph) -> tuple[Graph, list[Array]]:
    """The graph with its constant weights as further inputs, and their values. Subgraphs keep theirs."""
    weights = constant_weights(graph, graph.operations)
    tensors = (replace(each, value=None) if at in weights else each for at, each in enumerate(graph.tensors))
    return replace(graph, tensors=tuple(tensors), inputs=(*graph.inputs, *weights)), list(weights.values())


class WeightedStep(PreparedStep):
    """Adds the weights to each request for a step that was prepared without them."""

    def __init__(self, inner: PreparedStep, weights: Sequence[Array], alignment: int) -> None:
        self._inner, self._weights = inner, [_aligned(each, alignment) for each in weights]
        self.preference, self.interpreted = inner.preference, inner.interpreted

    def submit(self, request: Request, wait_for: Sequence[Fence]) -> Fence:
        request.inputs = [*request.inputs, *map(Slot, self._weights)]  # A copy would miss promotions.
        return self._inner.submit(request, wait_for)

    def run_inline(self, inputs: Sequence[Array]) -> list[Array] | None:
        return self._inner.run_inline([*inputs, *self._weights])

    def close(self) -> None:
        self._inner.close()


def _aligned(value: Array, alignment: int) -> Array:
    """Read-only, since all runs share it."""
    if value.flags.c_contiguous and address_of(value) % alignment == 0:
        array = value.view()
    else:
        array = aligned_empty(value.shape, value.dtype, alignment)
        array[...] = value
    array.flags.writeable = False
    return array
