"""Calls that walk tensors by their strides: copies, fills and elementwise formulas."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnsched.graph.sizes import all_same, divide_up, equal, hint_of, is_fixed, same
from nnsched.graph.types import Extents, TensorType
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.native.elementwise import Elementwise, Operand, elementwise
from nnsched.kernels.cpu.native.moving import Axis, Copy, copy, interleave
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.tasks import Step
from nnsched.kernels.lowering.coding import UNBOUNDED, Coding, coding_of, dense_strides
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import NULL, Address

_PLAIN = Coding(1, 0, *UNBOUNDED)
_ABSENT = Operand(NULL, 0, 0, 0, _PLAIN)
_KERNEL_AXES, _MOST_PLANES = 3, 4


class View(NamedTuple):
    address: Address
    strides: Sequence[int]
    storage: Storage
    coding: Coding = _PLAIN


def storage_of(type_: TensorType) -> Storage:
    return Storage(type_.dtype.name, type_.kind.is_quantized)


def view_of(address: Address, type_: TensorType, rank: int | None = None) -> View:
    """A whole tensor. With a `rank`, it stretches along any axis that turns out to have one element."""
    shape = (1,) * ((rank or 0) - len(type_.extents)) + type_.extents
    strides = dense_strides(shape, type_.dtype.itemsize)
    if rank is not None:
        strides = tuple(step * (1 - equal(n, 1)) for n, step in zip(shape, strides, strict=True))
    return View(address, strides, storage_of(type_), coding_of(type_))


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]


class Walk(NamedTuple):
    """Work over some axes, of which the last is the kernel's innermost."""

    axes: list[_Axis]
    addresses: Sequence[Address]
    call: Callable[[Sequence[_Axis], Sequence[Address]], Call]
    cycles: int

    def calls(self, assembler: Assembler) -> list[Step]:
        """The kernel takes the longest axes; there is a call for each point of any others."""
        if any(same(axis.extent, 0) for axis in self.axes):
            return []
        *outer, innermost = self.axes
        if len(outer) <= _KERNEL_AXES:
            unused = [_Axis(1, (0,) * len(self.addresses))] * (_KERNEL_AXES - len(outer))
            return [self.call([*unused, *self.axes], self.addresses)]
        shortest = outer.pop(min(range(len(outer)), key=lambda at: hint_of(outer[at].extent)))

        def point(index: int) -> list[Step]:
            addresses = _advanced(self.addresses, shortest, index)
            return self._replace(axes=[*outer, innermost], addresses=addresses).calls(assembler)

        return assembler.each(shortest.extent, point)

    def emit(self, assembler: Assembler) -> None:
        """Tasks share the first axis. An open one, such as a batch, may well be 1, so then the longest."""
        *outer, _ = (hint_of(axis.extent) for axis in self.axes)
        at = 0 if is_fixed(self.axes[0].extent) or not outer else outer.index(max(outer))
        shared = self.axes[at]

        def part(start: int, stop: int) -> list[Step]:
            axes = [*self.axes[:at], shared._replace(extent=stop - start), *self.axes[at + 1 :]]
            return self._replace(axes=axes, addresses=_advanced(self.addresses, shared, start)).calls(
                assembler
            )

        assembler.share(shared.extent, self.cycles, part, step=1 if outer else 64)


def _advanced(addresses: Sequence[Address], axis: _Axis, index: int) -> list[Address]:
    return [address + index * stride for address, stride in zip(addresses, axis.strides, strict=True)]


def _collapsed(shape: Extents, views: Sequence[View], may_repeat: bool) -> list[_Axis]:
    """As few axes as will do. Along the last, elements are neighbours, or in a source all the same one."""
    axes: list[_Axis] = []
    for extent, strides in zip(shape, zip(*(view.strides for view in views), strict=True), strict=True):
        if not same(extent, 1):
            joins = bool(axes) and all_same(axes[-1].strides, (extent * stride for stride in strides))
            axes.append(_Axis(extent * axes.pop().extent if joins else extent, strides))
    sizes = tuple(view.storage.size for view in views)
    steps = zip(axes[-1].strides, sizes, strict=True) if axes else ()
    if not axes or not all(same(stride, size) or (may_repeat and same(stride, 0)) for stride, size in steps):
        axes.append(_Axis(1, sizes))
    return axes


def _vectors(axes: Sequence[_Axis], per_vector: int) -> int:
    return math.prod(axis.extent for axis in axes[:-1]) * divide_up(axes[-1].extent, per_vector)


def copying(shape: Extents, to: View, source: View) -> Walk:
    size = to.storage.size

    def call(axes: Sequence[_Axis], addresses: Sequence[Address]) -> Call:
        run = axes[-1].extent * size
        record = Copy(
            addresses[0], addresses[1], run, *(Axis(axis.extent, *axis.strides) for axis in axes[:-1])
        )
        unit = run if is_fixed(run) and run in (1, 2, 4, 8) else None
        if unit and is_fixed(planes := record.inner.extent) and 1 < planes <= _MOST_PLANES:
            steps = record.inner.target, record.middle.source, record.middle.target
            if all_same(steps, (unit, unit, unit * planes)):
                return interleave(record, unit, planes)
        return copy(record, unit)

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
    if not same(to, source):
        copying((size,), *(View(address, (1,), Storage("uint8")) for address in (to, source))).emit(assembler)
