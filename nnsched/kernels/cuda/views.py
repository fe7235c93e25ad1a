"""Tensors as kernels see them, and the launches that walk them by their strides."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nnsched.graph.types import Extents, TensorType
from nnsched.kernels.cuda.assembler import Assembler
from nnsched.kernels.cuda.native.elementwise import AXES, THREADS, Elementwise, Operand, elementwise
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor
from nnsched.kernels.lowering.coding import UNBOUNDED, coding_of, dense_strides
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.simd.records import NULL, Address

ABSENT = Tensor(NULL)


def storage_of(type_: TensorType) -> str:
    return f"q{8 * type_.dtype.itemsize}" if type_.kind.is_quantized else type_.dtype.name


def tensor_of(
    address: Address, type_: TensorType, row: int, bounds: tuple[float, float] = UNBOUNDED
) -> Tensor:
    """A dense tensor whose rows have this length. `bounds` are what an activation lets through."""
    scale, zero, low, high, to_even = coding_of(type_, bounds)
    flip = -np.iinfo(type_.dtype).min if type_.kind.is_quantized else 0
    return Tensor(address, int(row % QUAD == 0), scale, 1 / scale, flip, int(zero) + flip, low, high, to_even)


def unless_real(site: Site) -> str | None:
    return None if all_real(site) else "its GPU kernel takes only floats, or quantised tensors with one scale"


class View(NamedTuple):
    """Strides are in elements."""

    address: Address
    type: TensorType
    strides: Sequence[int]

    def along(self, axis: int, start: int, step: int = 1) -> Self:
        strides = [stride * step if at == axis else stride for at, stride in enumerate(self.strides)]
        return self.advanced(start * self.strides[axis])._replace(strides=strides)

    def advanced(self, elements: int) -> Self:
        return self._replace(address=self.address + elements * self.type.dtype.itemsize)


def dense(address: Address, type_: TensorType, shape: Extents) -> View:
    return View(address, type_, dense_strides(shape, 1))


def view_of(assembler: Assembler, index: int, rank: int = 0) -> View:
    """A whole tensor, broadcast to `rank` axes."""
    type_ = assembler.graph.tensors[index].type
    shape = (1,) * (rank - len(type_.extents)) + type_.extents
    strides = [0 if n == 1 else step for n, step in zip(shape, dense_strides(shape, 1), strict=True)]
    return View(assembler[index], type_, strides)


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]


def _collapsed(shape: Extents, views: Sequence[View]) -> list[_Axis]:
    """As few axes as will do, and then as many as the kernel walks, innermost first. Short ones come last."""
    axes: list[_Axis] = []
    for extent, strides in zip(shape, zip(*(view.strides for view in views), strict=True), strict=True):
        if extent != 1:
            joins = bool(axes) and axes[-1].strides == tuple(extent * stride for stride in strides)
            axes.append(_Axis(extent * axes.pop().extent if joins else extent, strides))
    axes.reverse()
    if len(axes) > AXES:
        axes[1:] = sorted(axes[1:], key=lambda axis: -axis.extent)
    return axes + [_Axis(1, (0,) * len(views))] * (AXES - len(axes))


def apply(
    assembler: Assembler,
    formula: str,
    shape: Extents,
    views: Sequence[View],
    storages: Sequence[str],
    bounds: tuple[float, float] = UNBOUNDED,
    alpha: float = 0.0,
) -> None:
    """The first view is the result's. There is a launch for each point of the axes past the kernel's."""
    if 0 in shape:
        return
    axes = _collapsed(shape, views)
    (width, rows, planes, cubes), quads = axes[:AXES], math.ceil(axes[0].extent / QUAD)
    items = quads * rows.extent * planes.extent * cubes.extent
    geometry = items, width.extent, *map(divisor, (quads, rows.extent, planes.extent))

    def operand(at: int, point: Sequence[int]) -> Operand:
        view = views[at].advanced(
            sum(n * axis.strides[at] for n, axis in zip(point, axes[AXES:], strict=True))
        )
        step, *others = (axis.strides[at] for axis in axes[:AXES])
        row = math.gcd(view.address // view.type.dtype.itemsize, *others) if step == 1 else 1
        return Operand(tensor_of(view.address, view.type, row, UNBOUNDED if at else bounds), step, *others)

    for point in itertools.product(*(range(axis.extent) for axis in axes[AXES:])):
        operands = [operand(at, point) if at < len(views) else Operand(ABSENT) for at in range(4)]
        record = Elementwise(*geometry, alpha, *operands)  # type: ignore[call-arg, arg-type]
        assembler.launch(
            elementwise, record, items / THREADS, THREADS, formula, storages[0], (*storages[1:],)
        )


def convert(assembler: Assembler, shape: Extents, to: View, source: View) -> None:
    apply(assembler, "IDENTITY", shape, (to, source), (storage_of(to.type), storage_of(source.type)))


def bits_of(type_: TensorType) -> str:
    """The storage in which one kernel moves all types of a size."""
    return f"int{8 * type_.dtype.itemsize}"


def copy(assembler: Assembler, shape: Extents, to: View, source: View) -> None:
    apply(assembler, "IDENTITY", shape, (to, source), [bits_of(to.type)] * 2)


def fill(assembler: Assembler, shape: Extents, to: View, value: float) -> None:
    number = assembler.numbers(np.array([value], to.type.dtype))
    copy(assembler, shape, to, View(number, to.type, (0,) * len(shape)))
