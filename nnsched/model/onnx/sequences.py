"""ONNX's sequences of tensors, which exist only while a file is converted.

One whose length is known is a list of values. Any other is packed into two tensors, which a loop can carry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnsched.core.errors import BadDataError, require
from nnsched.graph.types import Kind, Shape
from nnsched.model.onnx.errors import UnsupportedError, support
from nnsched.model.optimize.movement import joined, moved_axis, reshaped_by, shape
from nnsched.model.optimize.values import Builder, Value
from nnsched.ops.families.control import common_shape


@dataclass(frozen=True, slots=True)
class Listed:
    kind: Kind
    items: tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Layout:
    """How the tensors of a packed sequence are stored."""

    shape: Shape = None
    """What is known of them all, as they are stored. None if there cannot be any."""
    axis: int = 0
    """They are stored with this axis moved to the front."""

    def merged(self, other: "Layout") -> "Layout":
        if self.shape is None or other.shape is None:
            return other if self.shape is None else self
        support(len(self.shape) == len(other.shape), "a run-time sequence of tensors of several ranks")
        support(
            self.axis == other.axis,
            "a choice between run-time sequences that were split along different axes",
        )
        return Layout(common_shape(self.shape, other.shape), self.axis)


@dataclass(frozen=True, slots=True)
class Packed:
    elements: Value
    """Those of all its tensors, in one flat run."""
    extents: Value
    """Flat too: for each tensor, its number of elements and then its shape."""
    layout: Layout

    @property
    def kind(self) -> Kind:
        return self.elements.kind

    @property
    def shape(self) -> tuple[int | None, ...]:
        if self.layout.shape is None:
            raise UnsupportedError("reading a run-time sequence that starts empty before adding to it")
        return self.layout.shape

    @property
    def table(self) -> Value:
        """The extents, with a row for each tensor."""
        return reshaped_by(self.extents, (-1, 1 + len(self.layout.shape or ())))


TensorSequence = Listed | Packed
Item = Value | TensorSequence
"""What a name in the file stands for."""


def as_tensor(item: Item) -> Value:
    if not isinstance(item, Value):
        raise BadDataError("it has a sequence where a tensor is needed")
    return item


def packed(sequence: TensorSequence, builder: Builder, axis: int = 0) -> Packed:
    """`axis` is that of the layout, unless the sequence has one already."""
    if isinstance(sequence, Packed):
        return sequence
    layout, elements, extents = Layout(), [builder.constant([], sequence.kind)], [builder.constant([])]
    for item in sequence.items:
        require(item.rank > axis or not axis, f"{item.type} does not fit the other tensors of its sequence")
        stored = moved_axis(item, axis, 0) if axis else item
        layout = layout.merged(Layout(stored.type.shape, axis))
        elements.append(reshaped_by(stored, (-1,)))
        extents += [shape(elements[-1]), shape(stored)]
    return Packed(joined(elements, 0), joined(extents, 0), layout)


def all_packed(sequences: Sequence[TensorSequence], builders: Sequence[Builder]) -> list[Packed]:
    """In one layout, each in its own builder."""
    axis = max((each.layout.axis for each in sequences if isinstance(each, Packed)), default=0)
    results, layout = [packed(*each, axis) for each in zip(sequences, builders, strict=True)], Layout()
    for each in results:
        layout = layout.merged(each.layout)
    return [replace(each, layout=layout) for each in results]


def tensors_of(items: Sequence[Value | Packed]) -> list[Value]:
    """What crosses the edge of a subgraph."""
    parts = ((each,) if isinstance(each, Value) else (each.elements, each.extents) for each in items)
    return [value for each in parts for value in each]


def with_tensors(items: Sequence[Value | Packed], tensors: Sequence[Value]) -> list[Value | Packed]:
    """The same on the other side of the edge."""
    supply = iter(tensors)
    return [
        next(supply) if isinstance(each, Value) else Packed(next(supply), next(supply), each.layout)
        for each in items
    ]
