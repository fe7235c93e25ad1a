"""Looks up rows of weights in the panels that were packed for `gemm`."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.numbers import as_float
from nnsched.kernels.simd.access import ELEMENTS, load_scalar, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import I64, Value


class Section(NamedTuple):
    """The panels for the rows from `first` on, each with `width` of them."""

    address: Address
    first: int
    width: int
    panel_bytes: int


class Embed(NamedTuple):
    target: Address
    indices: Address
    index_count: int
    rows: int
    depth: int
    usual: Section
    last: Section


@Kernel
def packed_rows(weights: str, index_dtype: str, dtype: str) -> Callable[[Embed], int]:
    """Fails on an index that is out of range."""
    packed_size, size, index_size = map(size_of, (weights, dtype, index_dtype))
    index_at = staged(lambda address: load_scalar(address, index_dtype).to(I64))

    @staged
    def move(to: Value, source: Value) -> None:
        store(to, as_float(load_scalar(source, weights), weights).to(ELEMENTS[dtype]))

    def run(p: Embed) -> int:
        for at in range(p.index_count):
            row = index_at(p.indices + at * index_size)
            if row < 0 or row >= p.rows:
                return 1
            address, first, width, panel_bytes = p.usual if row < p.last.first else p.last
            source = address + (row - first) // width * panel_bytes + 4 * width
            source += (row - first) % width * packed_size
            for x in range(p.depth):
                move(p.target + (at * p.depth + x) * size, source + x * width * packed_size)
        return 0

    return run
