"""A trace is a graph with every shape worked out in terms of its inputs' sizes. `tracing.py` makes one.

It is cut into stages wherever an extent depends on data, which a run must then read, and at each IF and
WHILE. It holds for all the sizes that pass its guards.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from nnsched.core.errors import Error
from nnsched.graph.graph import Operation, Tensor
from nnsched.graph.sizes import Size
from nnsched.graph.types import Array, Extents

Place = Hashable
"""Names one point at which a run reads sizes, in a way that is the same in every trace of a graph."""
Readings = Mapping[Place, tuple[int, ...]]


@dataclass(frozen=True, slots=True, eq=False)
class SizeTensor(Tensor):
    """A tensor that no operation writes, since its elements are sizes."""

    sizes: Array = field(kw_only=True, repr=False)


@dataclass(eq=False)
class Piece:
    """Operations whose shapes are all known before the first of them runs."""

    operations: list[Operation] = field(default_factory=list)
    guards: list[Size] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Read:
    """The elements of a tensor become the values of symbols."""

    tensor: int
    symbols: Extents
    place: Place


@dataclass(frozen=True, eq=False)
class Unsized:
    """An operation that tells its outputs' shapes only by running. Their unknown extents are symbols."""

    operation: Operation
    symbols: Extents
    place: Place
    """Output n is read at `(place, n)`."""


@dataclass(frozen=True, eq=False)
class Body:
    stages: "list[Stage]"
    outputs: tuple[int, ...] | None
    """None if it ends with a `Stop`."""


@dataclass(frozen=True, eq=False)
class Branch:
    """An output has a symbol of its own for each extent on which the two arms differ."""

    condition: int
    arms: tuple[Body, Body]
    outputs: tuple[int, ...]
    symbols: Extents
    source: Operation


@dataclass(frozen=True, eq=False)
class Loop:
    """A carried tensor has a symbol of its own for each extent that may change from round to round."""

    initial: tuple[int, ...]
    carried: tuple[int, ...]
    condition: Body
    body: Body
    symbols: Extents
    appended: Collection[int]
    """The positions at which the body's output is only the rows to add to the carried tensor."""
    source: Operation


@dataclass(frozen=True, eq=False)
class Stop:
    """The trace goes no further: for its hints the graph fails here, or else it needs more of them."""

    error: Error | None


Stage = Piece | Read | Unsized | Branch | Loop | Stop


@dataclass(frozen=True, eq=False)
class Trace:
    tensors: list[Tensor]
    inputs: tuple[int, ...]
    main: Body
    readings: Readings
    """The hints that it took for what depends on data."""
