"""Calls that walk tensors by their strides: copies, fills and elementwise formulas."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnsched.graph.types import Extents, TensorType
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.native.elementwise import Elementwise, Operand, elementwise
from nnsched.kernels.cpu.native.moving import Axis, Copy, copy
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.lowering.coding import UNBOUNDED, Coding, coding_of, dense_strides
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import NULL, Address

_PLAIN = Coding(1, 0, *UNBOUNDED)
_ABSENT = Operand(NULL, 0, 0, 0, _PLAIN)
_KERNEL_AXES = 3


class View(NamedTuple):
    address: Address
    strides: Sequence[int]
    storage: Storage
    coding: Coding = _PLAIN


def storage_of(type_: TensorType) -> Storage:
    return Storage(type_.dtype.name, type_.kind.is_quantized)


def view_of(address: Address, type_: TensorType, rank: int | None = None) -> View:
    """A whole tensor, broadcast to `rank` axes."""
    shape = (1,) * ((rank or 0) - len(type_.extents)) + type_.extents
    strides = [
        0 if n == 1 else step
        for n, step in zip(shape, dense_strides(shape, type_.dtype.itemsize), strict=True)
    ]
    return View(address, strides, storage_of(type_), coding_of(type_))


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]


class Walk(NamedTuple):
    """Work over some axes, of which the last is the kernel's innermost."""

    axes: list[_Axis]
    addresses: Sequence[Address]
    call: Callable[[Sequence[_Axis], Sequence[Address]], Call]
    cycles: float

    def calls(self) -> list[Call]:
        """The kernel takes the longest axes; there is a call for each point of any others."""
        if not all(axis.extent for axis in self.axes):
            return []
        *outer, innermost = self.axes
        looped = sorted(range(len(outer)), key=lambda at: outer[at].extent)[:-_KERNEL_AXES]
        taken = [axis for at, axis in enumerate(outer) if at not in looped]
        taken[:0] = [_Axis(1, (0,) * len(self.addresses))] * (_KERNEL_AXES - len(taken))
        calls = []
        for point in itertools.product(*(range(outer[at].extent) for at in looped)):
            addresses = self.addresses
            for at, index in zip(looped, point, strict=True):
                addresses = _advanced(addresses, outer[at], index)
            calls.append(self.call([*taken, innermost], addresses))
        return calls

    def emit(self, assembler: Assembler) -> None:
        first, *rest = self.axes

        def part(start: int, stop: int) -> list[Call]:
            axes = [first._replace(extent=stop - start), *rest]
            return self._replace(axes=axes, addresses=_advanced(self.addresses, first, start)).calls()

        assembler.share(first.extent, self.cycles, part, step=1 if rest else 64)


def _advanced(addresses: Sequence[Address], axis: _Axis, index: int) -> list[Address]:
    return [address + index * stride for address, stride in zip(addresses, axis.strides, strict=True)]


def _collapsed(shape: Extents, views: Sequence[View], may_repeat: bool) -> list[_Axis]:
    """As few axes as will do. Along the last, elements are neighbours, or in a source all the same one."""
    axes: list[_Axis] = []
    for extent, strides in zip(shape, zip(*(view.strides for view in views), strict=True), strict=True):
        if extent != 1:
            joins = bool(axes) and axes[-1].strides == tuple(extent * stride for stride in strides)
            axes.append(_Axis(extent * axes.pop().extent if joins else extent, strides))
    sizes = tuple(view.storage.size for view in views)
    steps = zip(axes[-1].strides, sizes, strict=True) if axes else ()
    if not axes or not all(stride == size or (may_repeat and stride == 0) for stride, size in steps):
        axes.append(_Axis(1, sizes))
    return axes


def _vectors(axes: Sequence[_Axis], per_vector: int) -> int:
    return math.prod(axis.extent for axis in axes[:-1]) * math.ceil(axes[-1].extent / per_vector)


def copying(shape: Extents, to: View, source: View) -> Walk:
    size = to.storage.size

    def call(axes: Sequence[_Axis], addresses: Sequence[Address]) -> Call:
        run = axes[-1].extent * size
        record = Copy(
            addresses[0], addresses[1], run, *(Axis(axis.extent, *axis.strides) for axis in axes[:-1])
        )
        return copy(record, run if run in (1, 2, 4, 8) else None)

    axes = _collapsed(shape, (to, source), may_repeat=False)
    return Walk(
        axes, (to.address, source.address), call, 4 * _vectors(axes, target.current().vector_bytes // size)
    )


def mapping(
    formula: str,
    shape: Extents,
    result: View,
    sources: Sequence[View],
    *,
    exact: bool = False,
    alpha: float = 0,
) -> Walk:
    views = (result, *sources)

    def call(axes: Sequence[_Axis], addresses: Sequence[Address]) -> Call:
        cubes, planes, rows, width = axes
        operands = [
            Operand(addresses[at], cubes.strides[at], planes.strides[at], rows.strides[at], view.coding)
            for at, view in enumerate(views)
        ]
        operands += [_ABSENT] * (4 - len(operands))
        record = Elementwise(cubes.extent, planes.extent, rows.extent, width.extent, alpha, *operands)
        storages, repeated = (
            tuple(view.storage for view in sources),
            tuple(not step for step in width.strides[1:]),
        )
        return elementwise(record, formula, exact, result.storage, storages, repeated)

    axes = _collapsed(shape, views, may_repeat=True)
    return Walk(axes, [view.address for view in views], call, 10 * _vectors(axes, target.current().lanes))


def filling(assembler: Assembler, shape: Extents, to: View, value: float) -> Walk:
    bits = Storage(f"int{8 * to.storage.size}")  # One kernel serves all types of a size.
    source = View(assembler.numbers([value], to.storage.dtype), (0,) * len(shape), bits)
    return mapping("IDENTITY", shape, to._replace(storage=bits), [source], exact=True)


def copy_bytes(assembler: Assembler, to: Address, source: Address, size: int) -> None:
    if to != source:
        copying((size,), *(View(address, (1,), Storage("uint8")) for address in (to, source))).emit(assembler)
