"""Writes the tables of pixels that layers read, where the sizes are not known before the run."""

from collections.abc import Callable
from typing import NamedTuple

from nnsched.kernels.cpu.native.epilogue import PIXEL_BYTES
from nnsched.kernels.simd.access import set_int32
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import subroutine


class Strides(NamedTuple):
    row: int
    pixel: int


class Pixels(NamedTuple):
    table: Address
    rows: int
    width: int
    row_entries: int
    """A row's last pixel is repeated until it has this many."""
    entries: int
    """And the very last until the table has this many."""
    source: Strides
    target: Strides
    residual: Strides


@subroutine
def _write(p: Pixels, entry: int, y: int, x: int) -> None:
    to = p.table + entry * PIXEL_BYTES
    set_int32(to, 0, y * p.source.row + x * p.source.pixel)
    set_int32(to, 1, y * p.target.row + x * p.target.pixel)
    set_int32(to, 2, y * p.residual.row + x * p.residual.pixel)


@Kernel
def list_pixels() -> Callable[[Pixels], None]:
    def run(p: Pixels) -> None:
        for y in range(p.rows):
            for x in range(p.row_entries):
                _write(p, y * p.row_entries + x, y, min(x, p.width - 1))
        for entry in range(p.rows * p.row_entries, p.entries):
            _write(p, entry, p.rows - 1, p.width - 1)

    return run


@Kernel
def list_patches() -> Callable[[Pixels], None]:
    """Each two by two pixels come together. The numbers of entries play no part."""

    def run(p: Pixels) -> None:
        entry = 0
        for y in range(0, p.rows, 2):
            for x in range(0, p.width, 2):
                for corner in range(4):
                    _write(p, entry, min(y + (corner >> 1), p.rows - 1), min(x + (corner & 1), p.width - 1))
                    entry += 1

    return run
