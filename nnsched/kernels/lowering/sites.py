"""An operation together with its graph, as the rules of a back end see it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnsched.graph.graph import Graph, Operation
from nnsched.graph.sizes import agree
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.kernels.simd import target
from nnsched.ops.calls import call_of, is_concrete
from nnsched.ops.signature import Call


@dataclass(frozen=True)
class Site:
    """One operation, as a rule sees it."""

    graph: Graph
    operation: Operation
    call: Call

    def constant(self, position: int) -> Array | None:
        index = self.input(position)
        return None if index is None else self.graph.tensors[index].value

    def input(self, position: int) -> int | None:
        return self.operation.inputs[position] if position < len(self.operation.inputs) else None

    def source(self, position: int = 0) -> int:
        """An input that is present."""
        index = self.operation.inputs[position]
        assert index is not None
        return index

    def are_constant(self, positions: Sequence[int]) -> bool:
        return all(self.input(at) is None or self.constant(at) is not None for at in positions)

    @property
    def result(self) -> int:
        return self.operation.outputs[0]


def site_of(graph: Graph, operation: Operation) -> Site:
    return Site(graph, operation, call_of(graph, operation))


def is_workable(call: Call) -> bool:
    """Whether all is known of the call, and none of its tensors is empty or of float64.

    A yes leaves no guard, so a back end that takes open sizes must allow for their being zero after all.
    """
    types = filter(None, (*call.inputs, *call.outputs))
    return is_concrete(call) and all(
        type_.is_static and not agree(type_.size, 0) and type_.kind is not Kind.FLOAT64 for type_ in types
    )


def is_real(type_: TensorType | None) -> bool:
    """Whether kernels can read and write the tensor as float32."""
    if type_ is None or type_.kind.is_quantized:
        return type_ is None or (type_.channels is None and 1e-30 < type_.scale < 1e30)
    return type_.dtype == np.float32 or (type_.dtype == np.float16 and target.current().has_float16)


def all_real(site: Site) -> bool:
    return all(map(is_real, (*site.call.inputs, *site.call.outputs)))
