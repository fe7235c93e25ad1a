"""A graph: tensors, and the operations between them in an order that can be run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnsched.graph.types import Array, Shape, TensorType


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    type: TensorType
    name: str = ""
    value: Array | None = field(default=None, repr=False)
    """Set for a constant. Never written to. In a large model it may be a strided view."""


@dataclass(frozen=True, slots=True)
class FromTensor:
    """Stands for an attribute whose value arrives at run time, in the tensor with this index."""

    index: int


@dataclass(frozen=True, slots=True)
class Origin:
    """An operation's position and name in the user's own model, whatever was folded since."""

    index: int
    name: str

    def __str__(self) -> str:
        return f"operation {self.index} ({self.name})"


@dataclass(frozen=True, slots=True, eq=False)
class Operation:
    """Tensors are named by their index in the graph; an omitted input is None.

    Whatever decides the shape of an output is an attribute, not an input: strides, axes, paddings.
    An attribute is a number, a tuple, a `Graph` or a `FromTensor`. One left out has its default.
    """

    kind: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attrs: Mapping[str, Any]
    origin: Origin

    @property
    def parameters(self) -> tuple[int, ...]:
        """The tensors that supply attributes at run time."""
        return tuple(value.index for value in self.attrs.values() if isinstance(value, FromTensor))

    @property
    def reads(self) -> tuple[int, ...]:
        return (*(index for index in self.inputs if index is not None), *self.parameters)

    @property
    def subgraphs(self) -> tuple["Graph", ...]:
        return tuple(value for value in self.attrs.values() if isinstance(value, Graph))

    def renumbered(self, numbers: Mapping[int, int] | Sequence[int]) -> "Operation":
        return Operation(
            self.kind,
            tuple(None if index is None else numbers[index] for index in self.inputs),
            tuple(numbers[index] for index in self.outputs),
            {
                name: FromTensor(numbers[value.index]) if isinstance(value, FromTensor) else value
                for name, value in self.attrs.items()
            },
            self.origin,
        )


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """An output may be repeated, and may also be an input or a constant."""

    tensors: tuple[Tensor, ...] = field(repr=False)
    operations: tuple[Operation, ...] = field(repr=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""
    relaxed: bool = False
    """Whether float32 may be computed with the range and precision of float16."""
    likely_shapes: tuple[tuple[Shape, ...], ...] = ()
    """Shapes of the inputs, which stand for all that runs may bring. A device may get ready for them."""
    is_optimized: bool = False
    """Whether the optimiser has already recognised the formulas in it."""

    def types(self, indices: Iterable[int]) -> tuple[TensorType, ...]:
        return tuple(self.tensors[index].type for index in indices)

    def uses(self) -> Counter[int]:
        """How often each tensor is read. Being an output counts too."""
        return Counter([*self.outputs, *(index for each in self.operations for index in each.reads)])

    def describe(self, index: int) -> str:
        name = self.tensors[index].name
        return f"tensor {name!r}" if name else f"tensor {index}"

    def extract(
        self, operations: Sequence[Operation], inputs: Sequence[int], outputs: Sequence[int]
    ) -> "Graph":
        """The graph of just these operations, with only the tensors that they use, renumbered."""
        touched = (index for operation in operations for index in (*operation.reads, *operation.outputs))
        numbers = {old: new for new, old in enumerate(dict.fromkeys((*inputs, *touched, *outputs)))}
        return replace(
            self,
            tensors=tuple(self.tensors[old] for old in numbers),
            operations=tuple(operation.renumbered(numbers) for operation in operations),
            inputs=tuple(numbers[index] for index in inputs),
            outputs=tuple(numbers[index] for index in outputs),
            likely_shapes=self.likely_shapes if tuple(inputs) == self.inputs else (),
        )

    def pruned(self) -> "Graph":
        """Without the operations and tensors on which no output depends."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.reads)
                kept.append(operation)
        return self.extract(kept[::-1], self.inputs, self.outputs)


BODIES = {"IF": ("then_branch", "else_branch"), "WHILE": ("condition", "body")}


def bodies_of(operation: Operation) -> tuple[Graph, ...]:
    return tuple(operation.attrs[name] for name in BODIES.get(operation.kind, ()))


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for operation in graph.operations:
        for body in bodies_of(operation):
            yield from all_graphs(body)
