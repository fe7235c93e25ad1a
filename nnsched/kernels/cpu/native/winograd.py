"""The transforms around Winograd's F(2x2, 3x3), which needs 16 products where a convolution has 36.

A patch is 4 by 4 inputs, and gives 2 by 2 outputs. Between the transforms, the 16 terms of each patch
lie `term_bytes` apart. The last row or column of a patch feeds only the last row or column of outputs.
With integers it is exact: the filter's transform is doubled each way, so the sums are four times too large.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.dots import Dot
from nnsched.kernels.cpu.native.epilogue import PIXEL_BYTES, SOURCE, Epilogue, Output, finish, pixel_offset
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged
from nnsched.kernels.simd.value import Value

_PATCH_BYTES = 4 * PIXEL_BYTES


class Terms(NamedTuple):
    address: Address
    term_bytes: int
    vectors: int
    """For each patch and term."""
    pixels: Address
    """Four for each patch."""
    patches: int


class Spread(NamedTuple):
    terms: Terms
    source: Address
    row: int
    pixel: int


class Collect(NamedTuple):
    terms: Terms
    scales: Address
    """For sums of integers: one for each channel."""
    out: Output


def _both_ways(transform: Callable[..., Sequence[Value]], square: Sequence[Sequence[Value]]) -> list[Value]:
    """Along the rows and then the columns. The result is in row-major order."""
    columns = [transform(*column) for column in zip(*(transform(*row) for row in square), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _first_term(terms: Any, patch: Value, vector: Value, dtype: str) -> Any:
    return terms.address + (patch * terms.vectors + vector) * (target.current().lanes * size_of(dtype))


@Kernel
def spread(dtype: str) -> Callable[[Spread], None]:
    @staged
    def step(p: Any, patch: Value, vector: Value) -> None:
        corner = p.source + pixel_offset(p.terms.pixels + patch * _PATCH_BYTES, 0, SOURCE)
        corner += vector * (target.current().lanes * size_of(dtype))
        inputs = [[load(corner + y * p.row + x * p.pixel, dtype) for x in range(4)] for y in range(4)]
        for at, term in enumerate(_both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), inputs)):
            store(_first_term(p.terms, patch, vector, dtype) + at * p.terms.term_bytes, term)

    def run(p: Spread) -> None:
        for patch in range(p.terms.patches):
            for vector in range(p.terms.vectors):
                step(p, patch, vector)

    return run


@Kernel
def collect(dot: Dot, epilogue: Epilogue) -> Callable[[Collect], None]:
    @staged
    def step(p: Any, patch: Value, vector: Value) -> None:
        first = _first_term(p.terms, patch, vector, dot.sums)
        terms = [
            [load(first + (4 * y + x) * p.terms.term_bytes, dot.sums) for x in range(4)] for y in range(4)
        ]
        outputs = _both_ways(lambda a, b, c, d: (a + b + c, b - c - d), terms)
        tile = [[each >> 2 if dot.is_scaled else each] for each in outputs]
        scales = [load(p.scales + vector * target.current().vector_bytes)] if dot.is_scaled else []
        finish(epilogue, p.out, tile, p.terms.pixels + patch * _PATCH_BYTES, vector, scales)

    def run(p: Collect) -> None:
        for patch in range(p.terms.patches):
            for vector in range(p.terms.vectors):
                step(p, patch, vector)

    return run
