"""Matrix products whose second operand arrives at run time. Each task packs the part that it needs."""

import math
from collections.abc import Sequence

from nnsched.graph.sizes import divide_up, larger, same, smaller
from nnsched.graph.types import Kind
from nnsched.kernels.cpu.assembler import TASK_CYCLES, Assembler
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.matrix import Matrix, Rows
from nnsched.kernels.cpu.native.dots import FLOATS
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copying, filling
from nnsched.kernels.cpu.tasks import Span, Step
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target
from nnsched.memory.preference import round_up
from nnsched.ops.families.dense import matmul_geometry


def _accepts(site: Site) -> bool:
    return not site.call["adj_x"] and all(type_ and type_.kind is Kind.FLOAT32 for type_ in site.call.inputs)


def _packing(assembler: Assembler, matrix: Matrix, source: View) -> list[Step]:
    """`source` is by depth, then column."""
    calls, depth, (_, column_stride) = list[Step](), matrix.tap_steps, source.strides
    for section, offset in tiles.panels_within(matrix.channels, Span(0, matrix.channels), FLOATS, depth):
        width, panel_bytes = section.panel_channels, section.panel_bytes(FLOATS, depth)
        panels = View(matrix.address + offset, (panel_bytes, 4 * width, 4), source.storage)
        calls += filling(assembler, (section.panels, 1, width), panels, 0).calls(assembler)
        whole, rest = divmod(section.channels.size, width)
        for first, shape in ((0, (whole, depth, width)), (whole, (1, depth, rest))):
            to = panels._replace(address=panels.address + first * panel_bytes + 4 * width)
            start = source.address + (section.channels.start + first * width) * column_stride
            calls += copying(
                shape, to, View(start, (width * column_stride, *source.strides), source.storage)
            ).calls(assembler)
    return calls


def _emit(places: Places, site: Site) -> None:
    shape, assembler = matmul_geometry(site.call), places.assembler
    x, y, to = (
        places.view(index, len(shape.batch) + 2) for index in (site.source(0), site.source(1), site.result)
    )
    y_strides = (4, 4 * shape.depth) if site.call["adj_y"] else (4 * shape.columns, 4)
    batch = math.prod(shape.batch)
    cycles = (
        tiles.product_cycles(shape.rows, shape.columns, shape.depth, FLOATS, 2)
        + shape.depth * shape.columns // 4
    )
    slices = larger(divide_up(16 * shape.depth * shape.columns, target.private_cache_bytes()), 1)
    width = larger(
        round_up(divide_up(shape.columns, slices), tiles.sections(shape.columns)[0].panel_channels), 1
    )
    bands = larger(divide_up(cycles, slices * TASK_CYCLES), assembler.threads // larger(slices * batch, 1))
    height = larger(round_up(divide_up(shape.rows, larger(bands, 1)), 24), 1)
    counts = *shape.batch, divide_up(shape.columns, width), divide_up(shape.rows, height)

    def piece(number: int) -> list[Step]:
        *index, slice_, band = _unravelled(number, counts)

        def start(view: View) -> int:
            return view.address + sum(at * stride for at, stride in zip(index, view.strides, strict=False))

        left, top = slice_ * width, band * height
        columns = shape.columns if same(counts[-2], 1) else smaller(width, shape.columns - left)
        matrix = Matrix(
            assembler.scratch(tiles.packed_bytes(columns, FLOATS, shape.depth)), columns, shape.depth
        )
        source = Rows(start(x) + 4 * top * shape.depth, 4 * shape.depth)
        result = Rows(start(to) + 4 * (top * shape.columns + left), 4 * shape.columns)
        packing = _packing(assembler, matrix, View(start(y) + left * y_strides[1], y_strides, y.storage))
        return packing + matrix.times_rows(assembler, smaller(height, shape.rows - top), source, result)

    assembler.share_items(math.prod(counts), cycles * batch, piece)


def _unravelled(number: int, counts: Sequence[int]) -> list[int]:
    indices = []
    for count in reversed(counts):
        number, index = divmod(number, count)
        indices.append(index)
    return indices[::-1]


RULES = {"BATCH_MATMUL": Rule(_emit, _accepts)}
