"""Kernels that write at indices. They take the updates in order, so of two to one place the later wins."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.journal import save
from nnsched.kernels.cpu.native.numbers import widened
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int64_at, load, load_scalar, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import I64, Value, intrinsic


class ScatterRows(NamedTuple):
    """For each of `rows`, an index is `depth` coordinates within `extents`. A call takes `width` of a row."""

    target: Address
    updates: Address
    indices: Address
    rows: int
    extents: Address
    depth: int
    row_bytes: int
    width: int
    journal: Address


class ScatterElements(NamedTuple):
    """Takes the rows of the indices from `start` to `stop`. An index counts `stride` bytes, up to `extent`.

    For each of the `rank` axes ahead of a row, innermost first, `axes` has the indices' extent and the
    target's stride. `step` is that stride along a row. It is zero for the axis that the indices address.
    """

    target: Address
    updates: Address
    indices: Address
    start: int
    stop: int
    axes: Address
    rank: int
    width: int
    step: int
    extent: int
    stride: int


def _combined(combine: str, dtype: str, old: Value, update: Value) -> Value:
    if combine == "REPLACE":
        return update
    first, second = (widened(each, dtype) if each.is_float else each for each in (old, update))
    if combine in ("ADD", "MUL"):
        return (first + second if combine == "ADD" else first * second).to(old.element)
    name = combine.lower()
    name = f"{name}imum" if old.is_float else f"u{name}" if dtype.startswith("u") else f"s{name}"
    return intrinsic(name, first, second).to(old.element)


def _updater(combine: str, dtype: str, read: Callable[[Value, str], Value]) -> staged:
    return staged(
        lambda to, update: store(to, _combined(combine, dtype, read(to, dtype), read(update, dtype)))
    )


def _index_reader(dtype: str) -> staged:
    return staged(lambda indices, at: load_scalar(indices + at * size_of(dtype), dtype).to(I64))


@Kernel
def scatter_rows(combine: str, dtype: str, index_dtype: str, wraps: bool) -> Callable[[ScatterRows], int]:
    """Fails on an index that is out of range. With `wraps`, a negative one counts from the end."""
    lanes, size, index_at = target.current().lanes, size_of(dtype), _index_reader(index_dtype)
    update_vector, update_one = (_updater(combine, dtype, read) for read in (load, load_scalar))

    def run(p: ScatterRows) -> int:
        whole = p.width - p.width % lanes
        for at in range(p.rows):
            row = 0
            for axis in range(p.depth):
                index, extent = index_at(p.indices, at * p.depth + axis), int64_at(p.extents, axis)
                index += extent if wraps and index < 0 else 0
                if index < 0 or index >= extent:
                    return 1
                row = row * extent + index
            to, update = p.target + row * p.row_bytes, p.updates + at * p.row_bytes
            save(p.journal, to, p.width * size)
            for x in range(0, whole, lanes):
                update_vector(to + x * size, update + x * size)
            for x in range(whole, p.width):
                update_one(to + x * size, update + x * size)
        return 0

    return run


@Kernel
def scatter_elements(combine: str, dtype: str, index_dtype: str) -> Callable[[ScatterElements], int]:
    """Fails on an index that is out of range. A negative one counts from the end."""
    size, index_at, update = size_of(dtype), _index_reader(index_dtype), _updater(combine, dtype, load_scalar)

    def run(p: ScatterElements) -> int:
        for row in range(p.start, p.stop):
            to, rest = p.target, row
            for axis in range(p.rank):
                rest, position = divmod(rest, int64_at(p.axes, 2 * axis))
                to += position * int64_at(p.axes, 2 * axis + 1)
            for at in range(row * p.width, (row + 1) * p.width):
                index = index_at(p.indices, at)
                index += p.extent if index < 0 else 0
                if index < 0 or index >= p.extent:
                    return 1
                update(to + index * p.stride, p.updates + at * size)
                to += p.step
        return 0

    return run
