"""A graph under construction, and what all the graphs from one file share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnsched.core.errors import BadDataError, concerning, require
from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.limits import MAX_CONSTANT_GROWTH, SPARE_CONSTANT_BYTES
from nnsched.graph.types import Array, Shape, TensorType
from nnsched.model.tflite.reader import File, Operator
from nnsched.model.tflite.tensors import contents, stored_type


@dataclass(frozen=True, slots=True)
class Variable:
    """A resource variable is known by its container and name, a variable tensor by its position."""

    name: str
    place: str | tuple[int, int]


@dataclass(slots=True)
class Conversion:
    file: File
    convert_operator: Callable[["Scope", Operator], None]
    needs: dict[str, Operator] = field(default_factory=dict)
    """What nnsched lacks for this file, each with the first operator that calls for it."""
    variables: dict[Variable, Tensor] = field(default_factory=dict)
    """With their initial values."""
    constant_bytes: int = 0

    def charge(self, size: int) -> None:
        """Counts memory that the file asks for. Sparse tensors and shared buffers cost it next to nothing."""
        self.constant_bytes += size
        limit = MAX_CONSTANT_GROWTH * self.file.size + SPARE_CONSTANT_BYTES
        if self.constant_bytes > limit:
            raise BadDataError(f"the constants are above the limit of {limit:,} bytes for a file this size")

    def declare(self, variable: Variable, type_: TensorType) -> None:
        """The first mention of a variable gives it its type, and zero for a value."""
        if variable not in self.variables:
            self.charge(type_.nbytes)
            self.initialise(variable, type_, np.full(type_.extents, type_.zero_point, type_.dtype))

    def initialise(self, variable: Variable, type_: TensorType, value: Array) -> None:
        value = np.asarray(value, order="C")
        value.flags.writeable = False
        self.variables[variable] = Tensor(type_, variable.name, value)


class Scope:
    """One use of one of the file's subgraphs.

    The file names a tensor by its *position*, and may overwrite a variable. The graph gives each
    value an *index* of its own, and takes the variables that it uses as extra inputs.
    """

    def __init__(self, conversion: Conversion, number: int) -> None:
        self.conversion, self.number = conversion, number
        self.subgraph = conversion.file.subgraphs[number]
        self.tensors: list[Tensor] = []
        self.operations: list[Operation] = []
        self.handles: dict[int, Variable] = {}
        """The variable behind each tensor of type RESOURCE, by position."""
        self.incoming: dict[Variable, int] = {}
        self.assigned: dict[Variable, int] = {}
        self._indices: dict[int, int] = {}

    def inlined(self, number: int) -> "Scope":
        """A use of another subgraph that adds to this very graph."""
        inner = Scope(self.conversion, number)
        inner.tensors, inner.operations = self.tensors, self.operations
        inner.incoming, inner.assigned = self.incoming, self.assigned
        return inner

    def convert_operators(self) -> None:
        for operator in self.subgraph.operators:
            with concerning(operator.origin):
                self.conversion.convert_operator(self, operator)

    def add(self, type_: TensorType, name: str = "", value: Array | None = None) -> int:
        self.tensors.append(Tensor(type_, name, value))
        return len(self.tensors) - 1

    def describe(self, position: int) -> str:
        name = self.subgraph.tensors[position].name
        return f"tensor {name!r}" if name else f"tensor {position}"

    def stored_type(self, position: int) -> TensorType:
        with concerning(self.describe(position)):
            return stored_type(self.subgraph.tensors[position])

    def read(self, position: int) -> int:
        """The index of the tensor's current value."""
        if position in self._indices:
            return self._indices[position]
        stored, type_ = self.subgraph.tensors[position], self.stored_type(position)
        if stored.is_variable:
            return self.current(self._declared(position))
        is_constant = stored.data or stored.sparsity or not type_.size
        require(is_constant, f"{self.describe(position)} is read before anything gives it a value")
        with concerning(self.describe(position)):
            self.conversion.charge(type_.nbytes)
            self._indices[position] = self.add(type_, stored.name, contents(stored, type_))
        return self._indices[position]

    def define(self, position: int, shape: Shape = None) -> int:
        """A new value for an input or an output. Stored shapes are often stale, so inference finds them."""
        index = self.add(self.stored_type(position).with_shape(shape), self.subgraph.tensors[position].name)
        self.bind(position, index)
        return index

    def bind(self, position: int, index: int) -> None:
        require(position not in self._indices, f"{self.describe(position)} is given a value twice")
        if self.subgraph.tensors[position].is_variable and position not in self.subgraph.inputs:
            self.assigned[self._declared(position)] = index
        else:
            self._indices[position] = index

    def handle(self, position: int | None) -> Variable:
        if position is None or position not in self.handles:
            raise BadDataError("it needs a variable's handle, as VAR_HANDLE gives")
        return self.handles[position]

    def current(self, variable: Variable) -> int:
        return self.assigned[variable] if variable in self.assigned else self.entering(variable)

    def entering(self, variable: Variable) -> int:
        """The index of the value that the variable has when this graph starts."""
        if variable not in self.incoming:
            self.incoming[variable] = self.add(self.conversion.variables[variable].type, variable.name)
        return self.incoming[variable]

    def graph(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        taken: Iterable[Variable],
        given: Iterable[Variable],
    ) -> Graph:
        """Not yet checked. The variables `taken` follow its inputs, and those `given` its outputs."""
        inputs, outputs = (*inputs, *map(self.entering, taken)), (*outputs, *map(self.current, given))
        return Graph(tuple(self.tensors), tuple(self.operations), inputs, outputs, self.subgraph.name)

    def fix_unassigned(self) -> None:
        """Turns the variables that are only ever read into constants."""
        for variable, index in self.incoming.items():
            if variable not in self.assigned:
                self.tensors[index] = self.conversion.variables[variable]

    def _declared(self, position: int) -> Variable:
        variable = Variable(self.subgraph.tensors[position].name, (self.number, position))
        self.conversion.declare(variable, self.stored_type(position))
        return variable
