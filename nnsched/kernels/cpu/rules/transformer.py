"""Normalisations, rotary embedding and attention."""

import math

import numpy as np

from nnsched.graph.sizes import divide_up, less, smaller
from nnsched.graph.types import Extents, Kind
from nnsched.kernels.cpu.native.attention import Attend, Operand, Scratch, attend, block_queries, spare_bytes
from nnsched.kernels.cpu.native.normalize import RootMeanSquare, Standardize, root_mean_square, standardize
from nnsched.kernels.cpu.native.rotary import Rotate, Strides, rotate
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.memory.preference import round_up
from nnsched.ops.families.transformer import (
    EXCLUDING,
    Attention,
    attention_geometry,
    attention_strides,
    normalized_rows,
)


def _is_float32(site: Site) -> bool:
    return site.call.output.kind is Kind.FLOAT32


def _has_floats(site: Site) -> bool:
    return is_real(site.call.output)


def _layer_normalization(places: Places, site: Site) -> None:
    (rows, length), assembler, bias = normalized_rows(site.call), places.assembler, site.input(2)
    to, source, scale = places[site.result], places[site.source()], places[site.source(1)]
    added = assembler.numbers(np.zeros(length), "float32") if bias is None else places[bias]

    def part(start: int, stop: int) -> list[Call]:
        ends = to + 4 * start * length, source + 4 * start * length
        return [standardize(Standardize(*ends, scale, added, stop - start, length, site.call["epsilon"]))]

    assembler.share(rows, rows * (100 + 12 * length // target.current().lanes), part)


def _rms_normalization(places: Places, site: Site) -> None:
    (rows, length), dtype = normalized_rows(site.call), site.call.output.dtype
    to, source, scale = places[site.result], places[site.source()], places[site.source(1)]

    def part(start: int, stop: int) -> list[Call]:
        offset = start * length * dtype.itemsize
        record = RootMeanSquare(
            to + offset, source + offset, scale, stop - start, length, site.call["epsilon"]
        )
        return [root_mean_square(record, dtype.name)]

    places.assembler.share(rows, rows * (50 + 6 * length // target.current().lanes), part)


def _strides(shape: Extents, rank: int, itemsize: int) -> list[int]:
    """Of the tensor at that rank, and 0 where it may broadcast."""
    shape = (1,) * (rank - len(shape)) + shape
    return [step * less(1, n) for step, n in zip(dense_strides(shape, itemsize), shape, strict=True)]


def _rotary_embedding(places: Places, site: Site) -> None:
    call, dtype = site.call, site.call.output.dtype
    to, source, cos, sin = (places[index] for index in (site.result, *site.operation.reads))
    own, by_cos, by_sin = (Strides(*_strides(call.shape(at), 4, dtype.itemsize)[:3]) for at in range(3))
    cubes, planes, rows, depth = (1, 1, 1, *call.output.extents)[-4:]

    def part(start: int, stop: int) -> list[Call]:
        record = Rotate(
            start, stop, to, source, cos, sin, own, by_cos, by_sin, planes, rows, depth, call.shape(1)[-1]
        )
        return [rotate(record, dtype.name, bool(call["interleaved"]))]

    count = math.prod((cubes, planes, rows))
    places.assembler.share(count, count * (40 + 4 * depth // target.current().lanes), part)


def _can_rotate(site: Site) -> bool:
    return _has_floats(site) and len(site.call.output.extents) <= 4


def _spans(places: Places, site: Site) -> Operand:
    if (index := site.input(4)) is None:
        return Operand(places.assembler.numbers([0, 2**31 - 1]), 0, 0, 0, 4)
    batch, row, _ = _strides(site.call.shape(4), 3, 4)
    return Operand(places[index], batch, 0, row, 4)


def _scratch(places: Places, site: Site, shape: Attention) -> Scratch:
    wide_row = 0 if _is_float32(site) else 4 * round_up(max(shape.depth, shape.value_depth), 16)
    wide_at = 8 * block_queries()
    spare_at = wide_at + shape.keys * wide_row
    start = places.assembler.scratch(spare_at + spare_bytes(shape.keys, shape.depth, shape.value_depth))
    return Scratch(start, start + wide_at, start + spare_at)


def _attention(places: Places, site: Site) -> None:
    call, shape, assembler = site.call, attention_geometry(site.call), places.assembler
    stored, dtype = places.as_stored(site), call.output.dtype

    def operand(position: int) -> Operand:
        address = assembler.numbers([0]) if (index := site.input(position)) is None else places[index]
        return Operand(address, *(dtype.itemsize * stride for stride in attention_strides(stored, position)))

    operands = operand(0), operand(1), operand(2), operand(3), _spans(places, site)
    to, scratch = places[site.result], _scratch(places, site, shape)
    group = shape.heads // shape.key_heads
    sizes = shape.heads, group, shape.queries, shape.keys, shape.depth, shape.value_depth
    options = call["scale"], EXCLUDING, call["causal"], call["nan_to_zero"], call["softcap"]

    def part(start: int, stop: int) -> list[Call]:
        return [attend(Attend(start, stop, to, *operands, scratch, *sizes, *options), dtype.name)]

    blocks, depths = divide_up(shape.queries, block_queries()), shape.depth + shape.value_depth
    for_a_key = smaller(blocks * (depths + 30), shape.queries * (depths // 4 + 4))
    for_a_head = shape.keys * for_a_key + 2 * shape.queries * depths + 200
    assembler.share(shape.batch * shape.heads * blocks, shape.batch * shape.heads * for_a_head, part)


RULES = {
    "LAYER_NORMALIZATION": Rule(_layer_normalization, _is_float32),
    "RMS_NORMALIZATION": Rule(_rms_normalization, _has_floats),
    "ROTARY_EMBEDDING": Rule(_rotary_embedding, _can_rotate),
    "ATTENTION": Rule(_attention, _has_floats),
}
