"""Kernels that walk tensors by their strides or by indices: formulas, copies, fills and gathers."""

from typing import Any, NamedTuple

from nnsched.kernels.cuda.native.formulas import FORMULAS
from nnsched.kernels.cuda.native.language import Divisor, block, divide, memory, thread, when
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor, read, read_one, write
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.value import I32, Value

THREADS = 256
AXES = 4


class Operand(NamedTuple):
    """Strides are in elements, innermost first."""

    tensor: Tensor
    step: int = 0
    row: int = 0
    plane: int = 0
    cube: int = 0


class Elementwise(NamedTuple):
    items: int
    width: int
    quads: Divisor
    rows: Divisor
    planes: Divisor
    alpha: float
    result: Operand
    first: Operand
    second: Operand
    third: Operand


def elementwise(p: Any, formula: str, result: str, sources: tuple[str, ...]) -> None:
    item = block() * THREADS + thread()
    with when(item < p.items):
        rest, quad = divide(item, p.quads)
        rest, row = divide(rest, p.rows)
        cube, plane = divide(rest, p.planes)
        count = p.width - quad * QUAD

        def index(of: Any) -> Value:
            return quad * QUAD * of.step + row * of.row + plane * of.plane + cube * of.cube  # type: ignore[no-any-return]

        operands = zip((p.first, p.second, p.third), sources, strict=False)
        quads = [read(each.tensor, storage, index(each), count, each.step) for each, storage in operands]
        values = [FORMULAS[formula](*each, p.alpha) for each in zip(*quads, strict=True)]
        write(p.result.tensor, result, index(p.result), count, values, p.result.step)


class Gather(NamedTuple):
    """From [tables, extent, width] to [tables, indices, width]."""

    source: Tensor
    target: Tensor
    indices: Tensor
    items: int
    width: int
    quads: Divisor
    lookups: Divisor
    extent: int
    status: Address
    failure: int
    """Written to the status if an index is out of range."""


def gather(p: Any, storage: str, index_storage: str) -> None:
    item = block() * THREADS + thread()
    with when(item < p.items):
        row, quad = divide(item, p.quads)
        table, position = divide(row, p.lookups)
        index, column = read_one(p.indices, index_storage, position), quad * QUAD
        valid = (index >= 0) & (index < p.extent)
        with when(valid):
            first = (table * p.extent + index.to(I32)) * p.width + column
            values = read(p.source, storage, first, p.width - column)
            write(p.target, storage, row * p.width + column, p.width - column, values)
        with when(~valid):
            memory(p.status, I32).store(item * 0, [p.failure])
