"""A graph that is being restated, one operation at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.sizes import is_fixed
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.kernels.lowering.sites import Site, is_workable
from nnsched.ops.calls import make_call, output_types
from nnsched.ops.contents import objects
from nnsched.ops.registry import signature_of
from nnsched.ops.trace import SizeTensor

FLOAT = TensorType(Kind.FLOAT32, None)

Decomposition = Callable[["Decomposer", Site], bool]
"""Adds what takes the operation's place, or else declines."""


class Decomposer:
    """Each operation that is added may be decomposed in its turn."""

    def __init__(self, graph: Graph, decompositions: Mapping[str, Decomposition]) -> None:
        self._decompositions = decompositions
        self.tensors, self.operations = list(graph.tensors), list[Operation]()
        self._graph = replace(graph, tensors=self.tensors)  # type: ignore[arg-type]

    def keep(self, operation: Operation) -> None:
        inputs = [None if index is None else self.type(index) for index in operation.inputs]
        call = make_call(
            signature_of(operation.kind), inputs, list(map(self.type, operation.outputs)), operation.attrs
        )
        self._origin, decomposition = operation.origin, self._decompositions.get(operation.kind)
        if not (
            decomposition and is_workable(call) and decomposition(self, Site(self._graph, operation, call))
        ):
            self.operations.append(operation)

    def type(self, index: int) -> TensorType:
        return self.tensors[index].type

    def tensor(self, type_: TensorType, value: Array | None = None) -> int:
        self.tensors.append(Tensor(type_, value=value))
        return len(self.tensors) - 1

    def constant(self, value: Array) -> int:
        """Of plain numbers."""
        return self.tensor(TensorType(Kind[value.dtype.name.upper()], value.shape), value)

    def integer(self, value: int, kind: Kind) -> int:
        """A scalar, whose value may be an open size."""
        if is_fixed(value):
            return self.constant(np.array(value, kind.dtype))
        self.tensors.append(SizeTensor(TensorType(kind, ()), sizes=objects([value], ())))
        return len(self.tensors) - 1

    def number(self, value: float) -> int:
        return self.constant(np.array(value, np.float32))

    def add(self, kind: str, *inputs: int | None, to: int | TensorType | None = None, **attrs: Any) -> int:
        """`to` is the output, or its type apart from the shape; by default that of the first input."""
        types = [None if index is None else self.type(index) for index in inputs]
        if not isinstance(to, int):
            signature, like = signature_of(kind), to or types[0]
            assert like
            to = self.tensor(output_types(signature, make_call(signature, types, [like], attrs))[0])
        self.keep(Operation(kind, inputs, (to,), attrs, self._origin))
        return to

    def convert(self, index: int, to: int | TensorType) -> int:
        source, result = self.type(index), self.type(to) if isinstance(to, int) else to
        kind = (
            "QUANTIZE" if result.kind.is_quantized else "DEQUANTIZE" if source.kind.is_quantized else "CAST"
        )
        return (
            self.add(kind, index, to=to) if isinstance(to, int) or source.kind is not result.kind else index
        )
