"""One formula over up to three operands, each with its own strides."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.numbers import Storage, decode, encode, widened
from nnsched.kernels.lowering.coding import Coding
from nnsched.kernels.lowering.formulas import FORMULAS
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, load, load_scalar, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import I1, Value, call, shaped, splat, suffix


class Operand(NamedTuple):
    """Strides are in bytes. Along a row, elements are neighbours or else all the same one."""

    address: Address
    cube: int
    plane: int
    row: int
    coding: Coding


class Elementwise(NamedTuple):
    cubes: int
    planes: int
    rows: int
    width: int
    alpha: float
    result: Operand
    first: Operand
    second: Operand
    third: Operand


def _cast(value: Value, dtype: str) -> Value:
    """Integers wrap. Reals saturate, with NaN as zero."""
    if not value.is_float or dtype.startswith("float"):
        return value.to(ELEMENTS[dtype])
    type_, name = shaped(ELEMENTS[dtype], value.lanes), "fptoui" if dtype.startswith("u") else "fptosi"
    return call(f"llvm.{name}.sat.{suffix(type_)}.{suffix(value.ir.type)}", type_, value)


@Kernel
def elementwise(
    formula: str, exact: bool, result: Storage, sources: tuple[Storage, ...], repeated: tuple[bool, ...]
) -> Callable[[Elementwise], None]:
    """`exact` computes on the stored elements themselves, rather than on the float32 that they stand for."""
    lanes = target.current().lanes

    @staged
    def locate(p: Any, cube: Value, plane: Value, row: Value) -> Any:
        operands = (p.result, p.first, p.second, p.third)[: 1 + len(sources)]
        return [each.address + cube * each.cube + plane * each.plane + row * each.row for each in operands]

    @staged
    def apply(p: Any, rows: Any, x: Value, count: Value | None = None) -> None:
        values = []
        operands = p.first, p.second, p.third
        for storage, same, row, operand in zip(sources, repeated, rows[1:], operands, strict=False):
            dtype = storage.dtype
            elements = splat(load_scalar(row, dtype)) if same else load(row + x * storage.size, dtype, count)
            values.append(widened(elements, dtype) if exact else decode(storage, operand.coding, elements))
        value = FORMULAS[formula](*values, p.alpha)
        plain = exact or value.element == I1
        elements = _cast(value, result.dtype) if plain else encode(result, p.result.coding, value)
        store(rows[0] + x * result.size, elements, count)

    def run(p: Elementwise) -> None:
        whole = p.width - p.width % lanes
        for cube in range(p.cubes):
            for plane in range(p.planes):
                for row in range(p.rows):
                    rows = locate(p, cube, plane, row)
                    for x in range(0, whole, lanes):
                        apply(p, rows, x)
                    if whole < p.width:
                        apply(p, rows, whole, p.width - whole)

    return run
