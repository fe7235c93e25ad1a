"""Layer normalisation and attention."""

import numpy as np

from nnsched.graph.sizes import divide_up, smaller
from nnsched.graph.types import Kind
from nnsched.kernels.cpu.native.attention import Attend, Operand, attend, block_queries, spare_bytes
from nnsched.kernels.cpu.native.normalize import Standardize, standardize
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.transformer import EXCLUDING, attention_geometry, attention_strides, normalized_rows


def _is_float32(site: Site) -> bool:
    return all(type_.kind is Kind.FLOAT32 for type_ in site.call.inputs if type_)


def _layer_normalization(places: Places, site: Site) -> None:
    (rows, length), assembler, bias = normalized_rows(site.call), places.assembler, site.input(2)
    to, source, scale = places[site.result], places[site.source()], places[site.source(1)]
    added = assembler.numbers(np.zeros(length), "float32") if bias is None else places[bias]

    def part(start: int, stop: int) -> list[Call]:
        ends = to + 4 * start * length, source + 4 * start * length
        return [standardize(Standardize(*ends, scale, added, stop - start, length, site.call["epsilon"]))]

    assembler.share(rows, rows * (100 + 12 * length // target.current().lanes), part)


def _attention(places: Places, site: Site) -> None:
    call, shape, assembler = site.call, attention_geometry(site.call), places.assembler

    def operand(position: int) -> Operand:
        address = assembler.numbers([0]) if (index := site.input(position)) is None else places[index]
        return Operand(address, *(4 * stride for stride in attention_strides(call, position)))

    operands = operand(0), operand(1), operand(2), operand(3)
    spare = assembler.scratch(spare_bytes(shape.keys, shape.depth, shape.value_depth))
    group = shape.heads // shape.key_heads
    sizes = shape.heads, group, shape.queries, shape.keys, shape.depth, shape.value_depth
    options = call["scale"], EXCLUDING, call["causal"], call["nan_to_zero"]

    def part(start: int, stop: int) -> list[Call]:
        return [attend(Attend(start, stop, places[site.result], *operands, spare, *sizes, *options))]

    blocks, depths = divide_up(shape.queries, block_queries()), shape.depth + shape.value_depth
    for_a_key = smaller(blocks * (depths + 30), shape.queries * (depths // 4 + 4))
    for_a_head = shape.keys * for_a_key + 2 * shape.queries * depths + 200
    assembler.share(shape.batch * shape.heads * blocks, shape.batch * shape.heads * for_a_head, part)


RULES = {
    "LAYER_NORMALIZATION": Rule(_layer_normalization, _is_float32),
    "ATTENTION": Rule(_attention, _is_float32),
}
