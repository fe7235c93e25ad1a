"""The inputs and outputs of an execution, each checked as it is set."""

from functools import lru_cache

import numpy as np

from nnsched.core.errors import BadDataError, BadStateError, require
from nnsched.graph.types import Array, Shape, TensorType, is_known
from nnsched.model.nnapi import Operand
from nnsched.ndk.compilation import Compilation, Side
from nnsched.ndk.footprints import Footprint
from nnsched.ndk.memory import Memory
from nnsched.ndk.model import check_operand
from nnsched.ndk.pointers import bytes_at
from nnsched.runtime.io import memory as domains
from nnsched.runtime.io.regions import Region

_Store = Array | domains.Memory


class Arguments:
    """Those of one side."""

    def __init__(self, compilation: Compilation, side: Side) -> None:
        self._compilation, self._side, self._declared = compilation, side, compilation.declared[side]
        self.given: dict[int, tuple[_Store, Shape] | None] = {}
        self._arrays: dict[int, Array] = {}
        self.footprints: dict[int, Footprint] = {}
        self.padded = False

    def set_buffer(self, index: int, stated: Operand | None, buffer: int, length: int) -> None:
        type_, size = self._type(index, stated, omitted=not buffer)
        if not buffer:
            self._set(index, None, None)
            return
        self._set(index, (data := bytes_at(buffer, length), type_.shape), size)
        self.footprints[index] = Footprint(None, buffer, self._touched(length, size))
        if length == size and buffer % type_.dtype.itemsize == 0:
            self._arrays[index] = np.ndarray(type_.extents, type_.dtype, data)

    def set_memory(
        self, index: int, stated: Operand | None, memory: Memory, offset: int, length: int
    ) -> None:
        type_, size = self._type(index, stated, omitted=False)
        store = memory.argument(self._compilation.port(self._side, index), type_.shape, offset, length)
        self._set(index, (store, type_.shape), size)
        self.footprints[index] = memory.footprint(offset, self._touched(length, size))

    def _touched(self, length: int, size: int | None) -> int:
        """An output's padding may be overwritten. What an input's holds does not matter."""
        return size if size and self._side == "input" else length

    def regions(self) -> list[Region | None]:
        for index in range(len(self._declared)):
            require(index in self.given, f"{self._side} {index} has not been set")
        return [each and Region(*each) for _, each in sorted(self.given.items())]

    def arrays(self) -> list[Array] | None:
        """The tensors, if all are in plain aligned buffers that hold nothing else."""
        count = len(self._declared)
        return [self._arrays[index] for index in range(count)] if len(self._arrays) == count else None

    def have_whole_shapes(self) -> bool:
        return all(is_known(each[1]) for each in self.given.values() if each)

    def _type(self, index: int, stated: Operand | None, *, omitted: bool) -> tuple[TensorType, int | None]:
        if not 0 <= index < len(self._declared):
            raise BadDataError(f"there is no {self._side} {index}")
        type_, size = _completed(self._declared[index], stated)
        if size is None and self._side == "input" and not omitted:
            raise BadDataError(f"input {index} is {type_}, so it needs a type that has all its dimensions")
        return type_, size

    def _set(self, index: int, argument: tuple[_Store, Shape] | None, size: int | None) -> None:
        if index in self.given:
            raise BadStateError(f"{self._side} {index} has already been set")
        if argument and isinstance(data := argument[0], np.ndarray) and (length := len(data)) != size:
            require(length, f"{self._side} {index} has a length of zero")
            if size is not None and (length < size or not self.padded):
                hint = "; enable padding first" if length > size else ""
                raise BadDataError(f"{self._side} {index} takes {size} bytes, not {length}{hint}")
        self.given[index] = argument


@lru_cache(1024)
def _completed(declared: TensorType, stated: Operand | None) -> tuple[TensorType, int | None]:
    """And its size, if known. Only the dimensions are taken: PyTorch states other scales than the model's."""
    type_ = declared
    if stated is not None:
        check_operand(stated)
        shape, known = tuple(extent or None for extent in stated.dimensions), declared.shape
        kept = known is None or (
            len(shape) == len(known) and all(n in (None, m) for n, m in zip(known, shape, strict=True))
        )
        require(kept, f"the operand is {declared}, so it cannot have dimensions {list(stated.dimensions)}")
        type_ = declared.with_shape(shape or known)
    return type_, type_.nbytes if type_.is_static else None
