"""A memory descriptor collects roles and dimensions until it is finished."""

from collections.abc import Sequence

from nnsched.core.errors import BadDataError, BadStateError, require
from nnsched.graph.structure import check_size
from nnsched.graph.types import Kind, Shape, TensorType, are_compatible, format_shape, merge_shapes
from nnsched.ndk.compilation import Compilation, Side
from nnsched.ndk.handles import Handled
from nnsched.ndk.memory import Memory
from nnsched.runtime.io import memory as domains
from nnsched.runtime.io.tensors import TensorInfo


class MemoryDesc(Handled):
    def __init__(self) -> None:
        self._roles: list[TensorInfo] = []
        self._shape: Shape = None
        self._finished = False

    def add_input_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        self._add_role(compilation, "input", index, frequency)

    def add_output_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        self._add_role(compilation, "output", index, frequency)

    def _add_role(self, compilation: Compilation, side: Side, index: int, frequency: float) -> None:
        self._require_unfinished()
        try:
            role = compilation.port(side, index)
        except BadStateError as unfinished:
            raise BadDataError(str(unfinished)) from None
        require(0 < frequency <= 1, f"the frequency must be above 0 and at most 1, not {frequency}")
        domains.described([*self._roles, role], self._shape)
        self._roles.append(role)

    def set_dimensions(self, dimensions: Sequence[int]) -> None:
        self._require_unfinished()
        given = tuple(extent or None for extent in dimensions) or None
        check_size(TensorType(Kind.UINT8, given))
        conflict = f"{format_shape(given)} conflicts with {format_shape(self._shape)}"
        require(are_compatible(given, self._shape), conflict)
        shape = merge_shapes(given, self._shape)
        if self._roles:
            domains.described(self._roles, shape)
        self._shape = shape

    def finish(self) -> None:
        self._require_unfinished()
        require(self._roles, "a descriptor needs at least one role")
        self._finished = True

    def allocate(self) -> Memory:
        if not self._finished:
            raise BadStateError("the descriptor is not finished")
        return Memory(domains.Memory(*self._roles, shape=self._shape))

    def _require_unfinished(self) -> None:
        if self._finished:
            raise BadStateError("the descriptor is already finished")
