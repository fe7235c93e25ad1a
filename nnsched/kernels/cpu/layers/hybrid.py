"""Runs a dense layer whose float input is rounded to 8 bits, so that the products are of integers."""

from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers.engine import Band, Format, Image
from nnsched.kernels.cpu.layers.matrix import MatrixEngine
from nnsched.kernels.cpu.native.rounding import STEP, Floats, Round, round_rows
from nnsched.kernels.cpu.rules.rounding import ROUNDING_CYCLES
from nnsched.kernels.cpu.tasks import Step
from nnsched.kernels.lowering.layer import Layer
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import size_of
from nnsched.memory import pages
from nnsched.memory.preference import round_up


class HybridEngine(MatrixEngine):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.format, self.may_read_in_place = Format("float32"), True
        self._stride = round_up(layer.inputs * size_of(self.dot.source) - STEP, pages.ALIGNMENT)

    def cycles(self, rows: int, channels: int) -> float:
        rounding = rows * (50 + ROUNDING_CYCLES * self.layer.inputs / target.current().lanes)
        return rounding + super().cycles(rows, channels)

    def spare_bytes(self, rows: int) -> int:
        return pages.ALIGNMENT + rows * self._stride

    def calls(self, assembler: Assembler, band: Band) -> list[Step]:
        levels = Image(band.spare + pages.ALIGNMENT, self._stride, self._stride, 0, Format(self.dot.source))
        rows = Floats(band.source.address, self.layer.inputs, band.source.row)
        record = Round(levels.address, levels.row, rows, band.extremes or rows, band.rows)
        return [round_rows(record, self.dot.source), *super().calls(assembler, band._replace(source=levels))]
