"""The transforms around Winograd's F(2x2, 3x3), which needs 16 products where a convolution has 36.

A patch is 4 by 4 inputs, and gives 2 by 2 outputs. Between the transforms, the 16 terms of each patch
lie `term_bytes` apart. The last row or column of a patch feeds only the last row or column of outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.epilogue import PIXEL_BYTES, SOURCE, Epilogue, Output, finish, pixel_offset
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import load, store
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
    out: Output


def _both_ways(transform: Callable[..., Sequence[Value]], square: Sequence[Sequence[Value]]) -> list[Value]:
    """Along the rows and then the columns. The result is in row-major order."""
    columns = [transform(*column) for column in zip(*(transform(*row) for row in square), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _first_term(terms: Any, patch: Value, vector: Value) -> Any:
    return terms.address + (patch * terms.vectors + vector) * target.current().vector_bytes


@Kernel
def spread() -> Callable[[Spread], None]:
    @staged
    def step(p: Any, patch: Value, vector: Value) -> None:
        corner = p.source + pixel_offset(p.terms.pixels + patch * _PATCH_BYTES, 0, SOURCE)
        corner += vector * target.current().vector_bytes
        inputs = [[load(corner + y * p.row + x * p.pixel) for x in range(4)] for y in range(4)]
        for at, term in enumerate(_both_ways(lambda a, b, c, d: (a - c, b + c, c - b, b - d), inputs)):
            store(_first_term(p.terms, patch, vector) + at * p.terms.term_bytes, term)

    def run(p: Spread) -> None:
        for patch in range(p.terms.patches):
            for vector in range(p.terms.vectors):
                step(p, patch, vector)

    return run


@Kernel
def collect(epilogue: Epilogue) -> Callable[[Collect], None]:
    @staged
    def step(p: Any, patch: Value, vector: Value) -> None:
        first = _first_term(p.terms, patch, vector)
        terms = [[load(first + (4 * y + x) * p.terms.term_bytes) for x in range(4)] for y in range(4)]
        outputs = _both_ways(lambda a, b, c, d: (a + b + c, b - c - d), terms)
        finish(epilogue, p.out, [[each] for each in outputs], p.terms.pixels + patch * _PATCH_BYTES, vector)

    def run(p: Collect) -> None:
        for patch in range(p.terms.patches):
            for vector in range(p.terms.vectors):
                step(p, patch, vector)

    return run
