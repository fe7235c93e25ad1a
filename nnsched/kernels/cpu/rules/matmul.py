"""Matrix products whose second operand arrives at run time. Each task packs the part that it needs."""

import itertools
import math

import numpy as np

from nnsched.graph.types import Kind
from nnsched.kernels.cpu.assembler import TASK_CYCLES, Assembler
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.matrix import Matrix, Rows
from nnsched.kernels.cpu.native.dots import FLOATS
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copying, filling
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.memory.preference import round_up
from nnsched.ops.families.dense import matmul_geometry


def _accepts(site: Site) -> bool:
    return not site.call["adj_x"] and all(type_ and type_.kind is Kind.FLOAT32 for type_ in site.call.inputs)


def _packing(assembler: Assembler, matrix: Matrix, source: View) -> list[Call]:
    """`source` is by depth, then column."""
    calls, depth, (_, column_stride) = [], matrix.tap_steps, source.strides
    for section, offset in tiles.panels_within(matrix.channels, range(matrix.channels), FLOATS, depth):
        width, panel_bytes = section.panel_channels, section.panel_bytes(FLOATS, depth)
        panels = View(matrix.address + offset, (panel_bytes, 4 * width, 4), source.storage)
        calls += filling(assembler, (section.panels, 1, width), panels, 0).calls()
        whole, rest = divmod(len(section.channels), width)
        for first, shape in ((0, (whole, depth, width)), (whole, (1, depth, rest))):
            to = panels._replace(address=panels.address + first * panel_bytes + 4 * width)
            start = source.address + (section.channels.start + first * width) * column_stride
            calls += copying(
                shape, to, View(start, (width * column_stride, *source.strides), source.storage)
            ).calls()
    return calls


def _emit(places: Places, site: Site) -> None:
    shape, assembler = matmul_geometry(site.call), places.assembler
    x, y, to = (
        places.view(index, len(shape.batch) + 2) for index in (site.source(0), site.source(1), site.result)
    )
    y_strides = (4, 4 * shape.depth) if site.call["adj_y"] else (4 * shape.columns, 4)
    cycles = (
        tiles.product_cycles(shape.rows, shape.columns, shape.depth, FLOATS, 2)
        + shape.depth * shape.columns / 4
    )
    slices = math.ceil(16 * shape.depth * shape.columns / target.private_cache_bytes())
    width = round_up(math.ceil(shape.columns / slices), tiles.sections(shape.columns)[0].panel_channels)
    bands = max(
        math.ceil(cycles / slices / TASK_CYCLES), assembler.threads // (slices * math.prod(shape.batch))
    )
    height = round_up(math.ceil(shape.rows / bands), 24)
    pieces = list(
        itertools.product(
            np.ndindex(shape.batch), range(0, shape.columns, width), range(0, shape.rows, height)
        )
    )

    def piece(index: tuple[int, ...], left: int, top: int) -> list[Call]:
        def start(view: View) -> int:
            return view.address + sum(at * stride for at, stride in zip(index, view.strides, strict=False))

        columns = min(width, shape.columns - left)
        matrix = Matrix(
            assembler.scratch(tiles.packed_bytes(columns, FLOATS, shape.depth)), columns, shape.depth
        )
        source = Rows(start(x) + 4 * top * shape.depth, 4 * shape.depth)
        result = Rows(start(to) + 4 * (top * shape.columns + left), 4 * shape.columns)
        packing = _packing(assembler, matrix, View(start(y) + left * y_strides[1], y_strides, y.storage))
        return packing + matrix.times_rows(assembler, min(height, shape.rows - top), source, result)

    total = cycles * math.prod(shape.batch)
    assembler.share(
        len(pieces), total, lambda first, stop: [call for each in pieces[first:stop] for call in piece(*each)]
    )


RULES = {"BATCH_MATMUL": Rule(_emit, _accepts)}
