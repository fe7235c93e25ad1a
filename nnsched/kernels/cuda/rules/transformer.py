"""Layer normalisation and attention."""

import math

from nnsched.kernels.cuda.assembler import Assembler, Rule
from nnsched.kernels.cuda.native.attention import (
    DEPTH_STEP,
    MAX_DEPTH,
    QUERIES,
    THREADS,
    Attend,
    Mask,
    attention,
)
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.rules.statistics import normalize_rows
from nnsched.kernels.cuda.views import ABSENT, storage_of, tensor_of, view_of
from nnsched.kernels.lowering.sites import Site
from nnsched.memory.preference import round_up
from nnsched.ops.families.transformer import attention_geometry, normalized_rows


def _layer_normalization(assembler: Assembler, site: Site) -> None:
    normalize_rows(assembler, site, normalized_rows(site.call)[1], site.call["epsilon"])


def _attention(assembler: Assembler, site: Site) -> None:
    call, shape, mask = site.call, attention_geometry(site.call), Mask(ABSENT)
    if (index := site.input(3)) is not None:
        view = view_of(assembler, index, 4)
        mask = Mask(tensor_of(view.address, view.type, 1), *view.strides)
    query, key = (tensor_of(assembler[site.source(at)], call.output, shape.depth) for at in (0, 1))
    value, target = (
        tensor_of(assembler[index], call.output, shape.value_depth) for index in (site.source(2), site.result)
    )
    tiles = math.ceil(shape.queries / QUERIES)
    geometry = divisor(shape.heads), divisor(tiles), shape.queries, shape.keys, shape.depth, shape.value_depth
    record = Attend(query, key, value, target, mask, *geometry, call["scale"], int(call["causal"]))
    depths = round_up(shape.depth, DEPTH_STEP), round_up(shape.value_depth, DEPTH_STEP)
    variant = storage_of(call.output), *depths, index is not None
    assembler.launch(attention, record, shape.batch * shape.heads * tiles, THREADS, *variant)


def _attention_objection(site: Site) -> str | None:
    shape = attention_geometry(site.call)
    fits = max(shape.depth, shape.value_depth) <= MAX_DEPTH
    return None if fits else f"the GPU's attention takes heads of at most {MAX_DEPTH} channels"


RULES = {
    "LAYER_NORMALIZATION": Rule(_layer_normalization),
    "ATTENTION": Rule(_attention, _attention_objection),
}
