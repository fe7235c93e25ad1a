"""Convolutions, dense layers and matrix products: their tiles, and their packed weights."""

import math
from dataclasses import replace

import numpy as np

from nnsched.graph.types import Array, Kind, TensorType
from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.native.epilogue import Epilogue, Output
from nnsched.kernels.cuda.native.gemm import PER_WORD, SLICE_WORDS, Gemm, Reading, Tile, gemm
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor
from nnsched.kernels.cuda.rules.layers import epilogue_of, image_of, source_of
from nnsched.kernels.cuda.views import ABSENT, convert, copy, dense, fill, storage_of, tensor_of, view_of
from nnsched.kernels.lowering.coding import UNBOUNDED
from nnsched.kernels.lowering.layer import Layer
from nnsched.kernels.lowering.sites import Site
from nnsched.memory.preference import round_up
from nnsched.ops.families.dense import matmul_geometry
from nnsched.ops.windows import Sweep

BROAD_TILES = Tile(64, 2, 2, 1), Tile(32, 4, 1, 1), Tile(32, 2, 2, 1)
DEEP_TILES = Tile(16, 2, 1, 1), Tile(16, 2, 1, 2), Tile(16, 1, 1, 4), Tile(16, 1, 1, 8)
"""For products too small to fill the GPU with broad tiles. Their warps share the depth."""
_MOST_WASTE = 1.2


def tile_for(parts: int, rows: int, columns: int, words: int, multiprocessors: int) -> Tile:
    """The largest that keeps all multiprocessors busy and hangs over the edge but little."""
    for tile in BROAD_TILES:
        blocks = parts * math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns)
        snug = blocks * tile.rows * tile.columns <= _MOST_WASTE * parts * rows * round_up(columns, 32)
        if snug and blocks >= multiprocessors:
            return tile
    return next((tile for tile in DEEP_TILES if words <= 3 * SLICE_WORDS * tile.slices), DEEP_TILES[-1])


def _words(depth: int, unit: str) -> int:
    return round_up(math.ceil(depth / PER_WORD[unit]), QUAD)


def _unit(layer: Layer, relaxed: bool) -> str:
    source, weights = layer.source_type, layer.weights.type
    if layer.is_quantized:
        return "int8" if source.dtype.itemsize == weights.dtype.itemsize == 1 else "float32"
    return "float16" if relaxed or source.kind is weights.kind is Kind.FLOAT16 else "float32"


def _shift(weights: TensorType) -> int:
    """The matrix units take signed weights."""
    return 128 if weights.dtype == np.uint8 else 0


def _packed(layer: Layer, unit: str) -> Array:
    if unit == "int8":
        filter_ = layer.weights.filter.astype(np.int16) - _shift(layer.weights.type)
    else:
        filter_ = layer.scaled_weights()[0]
    columns = filter_.reshape(layer.outputs, -1)
    packed = np.zeros((layer.outputs, _words(columns.shape[1], unit) * PER_WORD[unit]), unit)
    packed[:, : columns.shape[1]] = columns
    return packed


def _biases(layer: Layer, unit: str, source_zero: int) -> Array:
    if unit != "int8":
        return layer.scaled_weights()[1]
    totals = layer.weights.centred().reshape(layer.outputs, -1).sum(1, dtype=np.int64)
    return np.asarray(layer.weights.bias().astype(np.int64) - source_zero * totals).astype(np.int32)


def emit_layer(assembler: Assembler, layer: Layer) -> None:
    shape, unit, image = layer.shape, _unit(layer, assembler.graph.relaxed), source_of(assembler, layer)
    rows, columns = math.prod(shape.output_shape[:3]), shape.group_outputs
    depth = shape.down.taps * shape.across.taps * shape.group_inputs
    words, key, origins = _words(depth, unit), (unit, layer.packing_key), layer.weights.origins
    tile = tile_for(shape.groups, rows, columns, words, assembler.multiprocessors)
    weights = assembler.constant(("weights", key), lambda: _packed(layer, unit), *origins)
    biases = assembler.constant(("biases", key), lambda: _biases(layer, unit, image.tensor.zero), *origins)
    aligned, multipliers, zero = int(columns % QUAD == 0), ABSENT, 0
    if unit == "int8":
        multipliers = Tensor(assembler.numbers(layer.multipliers().astype(np.float32)), aligned)
        zero = layer.weights.type.zero_point - _shift(layer.weights.type)
    width = math.gcd(shape.group_inputs, 16 if unit == "int8" else QUAD)
    reading = Reading(storage_of(layer.source_type), width if width >= QUAD else 1, layer.is_pointwise)
    epilogue, output = epilogue_of(assembler, layer, columns)
    record = Gemm(
        image=image,
        rows=rows,
        columns=columns,
        depth=depth,
        group_inputs=divisor(shape.group_inputs),
        row_tiles=divisor(math.ceil(rows / tile.rows)),
        column_tiles=divisor(math.ceil(columns / tile.columns)),
        weights=weights,
        words=words,
        weights_zero=zero,
        biases=Tensor(biases, aligned),
        multipliers=multipliers,
        source_step=shape.group_inputs,
        weights_step=columns * words,
        pixel_step=0,
        channel_step=columns,
        out=output,
    )
    _launch(assembler, record, shape.groups, unit, tile, reading, epilogue)


def _launch(
    assembler: Assembler,
    record: Gemm,
    parts: int,
    unit: str,
    tile: Tile,
    reading: Reading,
    epilogue: Epilogue,
) -> None:
    blocks = parts * record.row_tiles.value * record.column_tiles.value
    assembler.launch(
        gemm, record, blocks, tile.threads, unit, tile, reading, epilogue, record.weights_zero != 0
    )


def _matmul(assembler: Assembler, site: Site) -> None:
    """The second operand arrives at run time, so a launch packs it."""
    call, shape = site.call, matmul_geometry(site.call)
    batch, rows, depth, columns = shape.batch, shape.rows, shape.depth, shape.columns
    parts, unit = math.prod(batch), "float16" if assembler.graph.relaxed else "float32"
    words, (x, y) = (
        _words(depth, unit),
        (view_of(assembler, at, len(batch) + 2) for at in site.operation.reads),
    )
    if x.type.size != parts * rows * depth:
        whole = dense(assembler.buffer(4 * parts * rows * depth), x.type, (*batch, rows, depth))
        copy(assembler, (*batch, rows, depth), whole, x)
        x = whole
    if not call["adj_y"]:
        y = y._replace(strides=(*y.strides[:-2], y.strides[-1], y.strides[-2]))
    padded = *batch, columns, words * PER_WORD[unit]
    packed = dense(
        assembler.buffer(4 * parts * columns * words), replace(y.type, kind=Kind[unit.upper()]), padded
    )
    if padded[-1] > depth:
        fill(assembler, padded, packed, 0)
    convert(assembler, (*batch, columns, depth), packed, y)
    tile, line = tile_for(parts, rows, columns, words, assembler.multiprocessors), Sweep(1, 1, 1, 1, 1, 0)
    target = tensor_of(assembler[site.result], call.output, columns)
    record = Gemm(
        image=image_of(x.address, x.type, depth, line, line),
        rows=rows,
        columns=columns,
        depth=depth,
        group_inputs=divisor(depth),
        row_tiles=divisor(math.ceil(rows / tile.rows)),
        column_tiles=divisor(math.ceil(columns / tile.columns)),
        weights=packed.address,
        words=words,
        weights_zero=0,
        biases=Tensor(assembler.numbers(np.zeros(columns, np.float32))),
        multipliers=ABSENT,
        source_step=rows * depth,
        weights_step=columns * words,
        pixel_step=rows,
        channel_step=0,
        out=Output(target, columns, *UNBOUNDED, 1.0, 0.0, ABSENT, 0),
    )
    reading = Reading("float32", 1 if depth % QUAD else QUAD, pointwise=True)
    _launch(assembler, record, parts, unit, tile, reading, Epilogue("float32"))


def _matmul_objection(site: Site) -> str | None:
    if any(type_ and type_.kind is not Kind.FLOAT32 for type_ in (*site.call.inputs, site.call.output)):
        return "the GPU's kernel for BATCH_MATMUL does not take these types"
    shape = matmul_geometry(site.call)
    broadcast = math.prod(shape.batch) * max(shape.rows, shape.columns) * round_up(shape.depth, 8)
    return "its operands are too large once they are broadcast" if broadcast > 1 << 30 else None


RULES = {"BATCH_MATMUL": Rule(_matmul, _matmul_objection)}
