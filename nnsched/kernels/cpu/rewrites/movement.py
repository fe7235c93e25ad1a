"""Operations that are a few reshapes, transposes, slices and gathers."""

from collections.abc import Sequence

import numpy as np

from nnsched.graph.quantization import scales
from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cpu.places import Site, all_real
from nnsched.kernels.cpu.rewrites.draft import FLOAT, Draft, Rewrite
from nnsched.kernels.cpu.rewrites.layouts import channels_last
from nnsched.ops.families.resize import nearest_sources
from nnsched.ops.movement import axis_of, replaced, zero_of
from nnsched.ops.signature import Call

Margins = Sequence[tuple[int, int]]


def padded(draft: Draft, index: int, margins: Margins) -> int:
    return draft.add("PAD", index, paddings=tuple(margins)) if np.any(margins) else index


def sliced(draft: Draft, index: int, *slices: slice) -> int:
    """Along the first axes."""
    shape = draft.type(index).extents
    slices += (slice(None),) * (len(shape) - len(slices))
    begin, end, strides = zip(*map(slice.indices, slices, shape), strict=True)
    return draft.add("STRIDED_SLICE", index, begin=begin, end=end, strides=strides)


def margins_of(call: Call, name: str) -> Margins:
    """The paddings or crops of an operation on blocks, for each spatial axis."""
    pairs = np.reshape(call[name], (-1, 2)).tolist()
    return [(before, after) for before, after in pairs[: len(call["block_shape"])]]


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _space_to_batch(draft: Draft, site: Site) -> bool:
    block, (_, *counts, depth) = site.call["block_shape"], site.call.output.extents
    image = padded(draft, site.source(), [(0, 0), *margins_of(site.call, "paddings"), (0, 0)])
    split, last = draft.add("RESHAPE", image, shape=(-1, *_interleaved(counts, block), depth)), 2 * len(block)
    blocks = draft.add("TRANSPOSE", split, perm=(*range(2, last + 1, 2), 0, *range(1, last + 2, 2)))
    draft.add("RESHAPE", blocks, to=site.result, shape=site.call.output.extents)
    return True


def _batch_to_space(draft: Draft, site: Site) -> bool:
    block, (_, *counts, depth) = site.call["block_shape"], site.call.shape()
    split, axes = draft.add("RESHAPE", site.source(), shape=(*block, -1, *counts, depth)), len(block)
    spatial = _interleaved(range(axes + 1, 2 * axes + 1), range(axes))
    blocks = draft.add("TRANSPOSE", split, perm=(axes, *spatial, 2 * axes + 1))
    whole = draft.add("RESHAPE", blocks, shape=(-1, *np.multiply(counts, block).tolist(), depth))
    begin = 0, *(before for before, _ in margins_of(site.call, "crops")), 0
    draft.add("SLICE", whole, to=site.result, begin=begin, size=site.call.output.extents)
    return True


def _nearest_integers(draft: Draft, site: Site) -> bool:
    if all_real(site):
        return False
    rows, columns = (draft.constant(nearest_sources(site.call, axis).astype(np.int32)) for axis in (1, 2))
    draft.add("GATHER", draft.add("GATHER", site.source(), columns, axis=2), rows, to=site.result, axis=1)
    return True


def _embedding(draft: Draft, site: Site) -> bool:
    """Only the rows that are looked up are dequantised."""
    lookups, table, stored = site.source(), site.call.input(1), site.constant(1)
    if table.kind is site.call.output.kind or stored is None:
        return False
    rows = draft.convert(draft.add("GATHER", draft.constant(stored), lookups), FLOAT)
    scale = draft.constant(np.asarray(scales(table, stored.ndim), np.float32))
    if table.channels and table.channels.axis == 0:
        scale = draft.add("GATHER", scale, lookups)
    draft.add("MUL", draft.add("SUB", rows, draft.number(table.zero_point)), scale, to=site.result)
    return True


def _gather_elements(draft: Draft, site: Site) -> bool:
    """With its axis last, it is a GATHER in which each row has indices of its own."""
    (data, indices), shape, axis = site.operation.reads, site.call.shape(1), axis_of(site.call)
    extent, last = site.call.shape()[axis], len(shape) - 1
    within = replaced(shape, axis, extent)
    data = data if within == site.call.shape() else sliced(draft, data, *map(slice, within))
    zero, count = (draft.constant(np.array(each, site.call.input(1).dtype)) for each in (0, extent))
    negative = draft.add("LESS", indices, zero, to=TensorType(Kind.BOOL, None))
    indices = draft.add("SELECT", negative, draft.add("ADD", indices, count), indices, to=site.call.input(1))
    order = (*range(axis), *range(axis + 1, last + 1), axis)
    rows = (draft.add("TRANSPOSE", each, perm=order) for each in (data, indices))
    picked = draft.add("GATHER", *rows, axis=last, batch_dims=last)
    draft.add("TRANSPOSE", picked, to=site.result, perm=tuple(np.argsort(order).tolist()))
    return True


def _fill(draft: Draft, site: Site) -> bool:
    value = draft.add("RESHAPE", site.source(), shape=())
    draft.add("BROADCAST_TO", value, to=site.result, shape=site.call.output.extents)
    return True


def _zeros_like(draft: Draft, site: Site) -> bool:
    result = site.call.output
    zero = draft.tensor(result.with_shape(()), np.array(zero_of(site.call), result.dtype))
    draft.add("BROADCAST_TO", zero, to=site.result, shape=result.extents)
    return True


def _on_images(rewrite: Rewrite) -> Rewrite:
    return lambda draft, site: channels_last(draft, site) or rewrite(draft, site)


REWRITES: dict[str, Rewrite] = {
    "SPACE_TO_BATCH_ND": _on_images(_space_to_batch),
    "BATCH_TO_SPACE_ND": _on_images(_batch_to_space),
    "RESIZE_NEAREST_NEIGHBOR": _on_images(_nearest_integers),
    "EMBEDDING_LOOKUP": _embedding,
    "GATHER_ELEMENTS": _gather_elements,
    "FILL": _fill,
    "ZEROS_LIKE": _zeros_like,
}
