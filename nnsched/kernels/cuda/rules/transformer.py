"""Layer normalisation and attention."""

import math

from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.native.attention import (
    DEPTH_STEP,
    MAX_DEPTH,
    QUERIES,
    THREADS,
    Attend,
    Operand,
    attention,
)
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.rules.statistics import normalize_rows
from nnsched.kernels.cuda.views import ABSENT, storage_of, tensor_of
from nnsched.kernels.lowering.sites import Site
from nnsched.memory.preference import round_up
from nnsched.ops.families.transformer import EXCLUDING, attention_geometry, attention_strides, normalized_rows


def _layer_normalization(assembler: Assembler, site: Site) -> None:
    normalize_rows(assembler, site, normalized_rows(site.call)[1], site.call["epsilon"])


def _attention(assembler: Assembler, site: Site) -> None:
    call, shape = site.call, attention_geometry(site.call)

    def operand(position: int, row: int) -> Operand:
        index = site.input(position)
        tensor = ABSENT if index is None else tensor_of(assembler[index], call.output, row)
        return Operand(tensor, *attention_strides(call, position))

    query, key = operand(0, shape.depth), operand(1, shape.depth)
    value, mask = operand(2, shape.value_depth), operand(3, 1)
    target = tensor_of(assembler[site.result], call.output, shape.value_depth)
    tiles = math.ceil(shape.queries / QUERIES)
    group = shape.heads // shape.key_heads
    sizes = shape.queries, shape.keys, shape.depth, shape.value_depth
    geometry = divisor(shape.heads), divisor(group), divisor(tiles), *sizes
    options = call["scale"], EXCLUDING, int(call["causal"]), int(call["nan_to_zero"])
    record = Attend(query, key, value, mask, target, *geometry, *options)
    depths = round_up(shape.depth, DEPTH_STEP), round_up(shape.value_depth, DEPTH_STEP)
    variant = storage_of(call.output), *depths, site.input(3) is not None
    assembler.launch(attention, record, shape.batch * shape.heads * tiles, THREADS, *variant)


def _attention_objection(site: Site) -> str | None:
    shape = attention_geometry(site.call)
    if site.call["softcap"]:
        return "the GPU's attention has no softcap"
    fits = max(shape.depth, shape.value_depth) <= MAX_DEPTH
    return None if fits else f"the GPU's attention takes heads of at most {MAX_DEPTH} channels"


RULES = {
    "LAYER_NORMALIZATION": Rule(_layer_normalization),
    "ATTENTION": Rule(_attention, _attention_objection),
}
