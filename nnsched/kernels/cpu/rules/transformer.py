"""Layer normalisation and attention."""

import math

import numpy as np

from nnsched.graph.types import Kind
from nnsched.kernels.cpu.native.attention import Attend, Mask, attend, block_queries, spare_bytes
from nnsched.kernels.cpu.native.normalize import Standardize, standardize
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.transformer import attention_geometry, normalized_rows


def _is_float32(site: Site) -> bool:
    return all(type_.kind is Kind.FLOAT32 for type_ in site.call.inputs if type_)


def _layer_normalization(places: Places, site: Site) -> None:
    (rows, length), assembler, bias = normalized_rows(site.call), places.assembler, site.input(2)
    to, source, scale = places[site.result], places[site.source()], places[site.source(1)]
    added = assembler.numbers(np.zeros(length), "float32") if bias is None else places[bias]

    def part(start: int, stop: int) -> list[Call]:
        ends = to + 4 * start * length, source + 4 * start * length
        return [standardize(Standardize(*ends, scale, added, stop - start, length, site.call["epsilon"]))]

    assembler.share(rows, rows * (100 + 12 * length / target.current().lanes), part)


def _attention(places: Places, site: Site) -> None:
    shape, assembler = attention_geometry(site.call), places.assembler
    tensors = places[site.result], places[site.source(0)], places[site.source(1)], places[site.source(2)]
    mask = Mask(assembler.numbers([0]), 0, 0, 0, 0)
    if (index := site.input(3)) is not None:
        mask = Mask(places[index], *places.view(index, 4).strides)
    spare = assembler.scratch(spare_bytes(shape.keys, shape.depth, shape.value_depth))
    sizes = shape.heads, shape.queries, shape.keys, shape.depth, shape.value_depth

    def part(start: int, stop: int) -> list[Call]:
        return [
            attend(
                Attend(start, stop, *tensors, mask, spare, *sizes, site.call["scale"], site.call["causal"])
            )
        ]

    blocks = shape.batch * shape.heads * math.ceil(shape.queries / block_queries())
    depths = shape.depth + shape.value_depth
    assembler.share(blocks, blocks * (shape.keys * (depths + 30) + 2 * block_queries() * depths), part)


RULES = {
    "LAYER_NORMALIZATION": Rule(_layer_normalization, _is_float32),
    "ATTENTION": Rule(_attention, _is_float32),
}
