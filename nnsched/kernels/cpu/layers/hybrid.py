"""Runs a dense layer that rounds its float input to 8 bits, so that the products are of integers."""

from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers.engine import Band, Format, Image
from nnsched.kernels.cpu.layers.layer import Layer
from nnsched.kernels.cpu.layers.matrix import MatrixEngine
from nnsched.kernels.cpu.native.rounding import STEP, Round, round_rows
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import size_of
from nnsched.kernels.simd.kernel import Call
from nnsched.memory import pages
from nnsched.memory.preference import round_up

_ROUNDING_CYCLES = 6
"""For each vector of input."""


class HybridEngine(MatrixEngine):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._levels = Format(self._dot.source)
        self.format, self.may_read_in_place = Format("float32"), True
        row_bytes = round_up(layer.inputs, target.current().lanes) * size_of(self._dot.source)
        self._stride = round_up(row_bytes - STEP, pages.ALIGNMENT)

    def cycles(self, rows: int, channels: int) -> float:
        rounding = rows * (50 + _ROUNDING_CYCLES * self.layer.inputs / target.current().lanes)
        return rounding + super().cycles(rows, channels)

    def spare_bytes(self, rows: int) -> int:
        return pages.ALIGNMENT + rows * self._stride

    def calls(self, assembler: Assembler, band: Band) -> list[Call]:
        levels = Image(band.spare + pages.ALIGNMENT, self._stride, self._stride, 0, self._levels)
        rows = Round(
            levels.address, levels.row, band.source.address, band.source.row, band.rows, self.layer.inputs
        )
        return [round_rows(rows, self._dot.source), *super().calls(assembler, band._replace(source=levels))]
