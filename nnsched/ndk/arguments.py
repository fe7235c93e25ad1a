"""The inputs and outputs of an execution, each checked as it is set."""

from nnsched.core.errors import BadDataError, BadStateError, require
from nnsched.graph.types import Array, TensorType
from nnsched.model.nnapi import Operand
from nnsched.ndk.compilation import Compilation, Side
from nnsched.ndk.memory import Memory
from nnsched.ndk.model import check_operand
from nnsched.ndk.pointers import bytes_at
from nnsched.runtime import domains
from nnsched.runtime.regions import Region


class Arguments:
    """Those of one side."""

    def __init__(self, compilation: Compilation, side: Side) -> None:
        self._compilation, self._side, self._declared = compilation, side, compilation.declared[side]
        self.given: dict[int, Region | None] = {}
        self.padded = False
        self.all_sized = True

    def set_buffer(self, index: int, stated: Operand | None, buffer: int, length: int) -> None:
        type_ = self._type(index, stated, omitted=not buffer)
        self._require_unset(index)
        if buffer:
            require(length, "the length is zero, but the buffer is not null")
            self._set(index, type_, bytes_at(buffer, length))
        else:
            self.given[index] = None

    def set_memory(
        self, index: int, stated: Operand | None, source: Memory, offset: int, length: int
    ) -> None:
        type_ = self._type(index, stated, omitted=False)
        store = source.argument(self._compilation.port(self._side, index), type_.shape, offset, length)
        self._require_unset(index)
        self._set(index, type_, store)

    def in_order(self) -> list[Region | None]:
        for index in range(len(self._declared)):
            if index not in self.given:
                raise BadDataError(f"{self._side} {index} has not been set")
        return [self.given[index] for index in range(len(self._declared))]

    def _type(self, index: int, stated: Operand | None, *, omitted: bool) -> TensorType:
        """Of what is stated only the dimensions count: PyTorch states a scale that is not the model's."""
        if not 0 <= index < len(self._declared):
            raise BadDataError(f"there is no {self._side} {index}")
        type_ = self._declared[index]
        if stated is not None:
            check_operand(stated)
            shape, known = tuple(extent or None for extent in stated.dimensions), type_.shape
            kept = known is None or (
                len(shape) == len(known) and all(n in (None, m) for n, m in zip(known, shape, strict=True))
            )
            require(kept, f"{self._side} {index} is {type_}, not of dimensions {list(stated.dimensions)}")
            type_ = type_.with_shape(shape or known)
        if self._side == "input" and not omitted and not type_.is_static:
            raise BadDataError(f"input {index} is {type_}, so it needs a type that has all its dimensions")
        return type_

    def _require_unset(self, index: int) -> None:
        if index in self.given:
            raise BadStateError(f"{self._side} {index} has already been set")

    def _set(self, index: int, type_: TensorType, store: Array | domains.Memory) -> None:
        sized = type_.is_static
        if sized and not isinstance(store, domains.Memory):
            spare = len(store) - type_.nbytes
            if spare < 0 or (spare and not self.padded):
                hint = "; enable padding first" if spare > 0 else ""
                raise BadDataError(f"{self._side} {index} takes {type_.nbytes} bytes, not {len(store)}{hint}")
        self.given[index] = Region(store, type_.shape)
        self.all_sized &= sized
