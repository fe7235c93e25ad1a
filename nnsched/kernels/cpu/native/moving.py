"""Kernels that move bytes: by strides, and by indices."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, load_scalar, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import I64, Value


class Axis(NamedTuple):
    extent: int
    target: int
    source: int


class Copy(NamedTuple):
    """Copies a run of bytes at each point of three axes, whose strides are in bytes."""

    target: Address
    source: Address
    run_bytes: int
    outer: Axis
    middle: Axis
    inner: Axis


class Gather(NamedTuple):
    """For each of `tables`, copies the rows that the indices name."""

    target: Address
    source: Address
    indices: Address
    index_count: int
    tables: int
    rows: int
    row_bytes: int


@staged
def _vector_bytes() -> Value:
    return Value(I64(target.current().vector_bytes))


@staged
def _move_vector(to: Value, source: Value, count: Value | None = None) -> None:
    store(to, load(source, "uint8", count, target.current().vector_bytes), count)


@subroutine
def _move_run(to: int, source: int, size: int) -> None:
    done = 0
    while done + _vector_bytes() <= size:
        _move_vector(to + done, source + done)
        done += _vector_bytes()
    if done < size:
        _move_vector(to + done, source + done, size - done)


@Kernel
def copy(unit: int | None) -> Callable[[Copy], None]:
    """`unit` is the run's length if that is a small power of two."""
    move_unit = staged(lambda to, source, _: store(to, load(source, "uint8", lanes=unit)))
    move = move_unit if unit else _move_run

    def run(p: Copy) -> None:
        for i in range(p.outer.extent):
            for j in range(p.middle.extent):
                to = p.target + i * p.outer.target + j * p.middle.target
                source = p.source + i * p.outer.source + j * p.middle.source
                for k in range(p.inner.extent):
                    move(to + k * p.inner.target, source + k * p.inner.source, p.run_bytes)

    return run


@Kernel
def gather(index_dtype: str) -> Callable[[Gather], int]:
    """Fails on an index that is out of range."""
    index_at = staged(
        lambda indices, at: load_scalar(indices + at * size_of(index_dtype), index_dtype).to(I64)
    )

    def run(p: Gather) -> int:
        to = p.target
        for table in range(p.tables):
            for at in range(p.index_count):
                row = index_at(p.indices, at)
                if row < 0 or row >= p.rows:
                    return 1
                _move_run(to, p.source + (table * p.rows + row) * p.row_bytes, p.row_bytes)
                to += p.row_bytes
        return 0

    return run
