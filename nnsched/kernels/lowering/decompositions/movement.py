"""Operations that are a few reshapes, transposes, slices and gathers."""

import operator
from collections.abc import Sequence

import numpy as np

from nnsched.graph.quantization import scales
from nnsched.graph.sizes import agree, same
from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.lowering.decompositions.decomposer import FLOAT, Decomposer, Decomposition
from nnsched.kernels.lowering.decompositions.layouts import channels_last
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.ops.families.resize import nearest_sources
from nnsched.ops.families.slicing import start_and_count
from nnsched.ops.movement import axis_of, replaced, zero_of
from nnsched.ops.signature import Call

Margins = Sequence[tuple[int, int]]


def padded(decomposer: Decomposer, index: int, margins: Margins) -> int:
    is_idle = all(same(amount, 0) for pair in margins for amount in pair)
    return index if is_idle else decomposer.add("PAD", index, paddings=tuple(margins))


def sliced(decomposer: Decomposer, index: int, *slices: slice) -> int:
    """Along the first axes, and forwards."""
    shape = decomposer.type(index).extents
    slices += (slice(None),) * (len(shape) - len(slices))
    begin, counts = zip(*map(start_and_count, slices, shape), strict=True)
    strides = tuple(each.step or 1 for each in slices)
    end = tuple(start + count * step for start, count, step in zip(begin, counts, strides, strict=True))
    return decomposer.add("STRIDED_SLICE", index, begin=begin, end=end, strides=strides)


def margins_of(call: Call, name: str) -> Margins:
    """The paddings or crops of an operation on blocks, for each spatial axis."""
    pairs = np.reshape(call[name], (-1, 2)).tolist()
    return [(before, after) for before, after in pairs[: len(call["block_shape"])]]


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _space_to_batch(decomposer: Decomposer, site: Site) -> bool:
    block, (_, *counts, depth) = site.call["block_shape"], site.call.output.extents
    image = padded(decomposer, site.source(), [(0, 0), *margins_of(site.call, "paddings"), (0, 0)])
    split, last = (
        decomposer.add("RESHAPE", image, shape=(-1, *_interleaved(counts, block), depth)),
        2 * len(block),
    )
    blocks = decomposer.add("TRANSPOSE", split, perm=(*range(2, last + 1, 2), 0, *range(1, last + 2, 2)))
    decomposer.add("RESHAPE", blocks, to=site.result, shape=site.call.output.extents)
    return True


def _batch_to_space(decomposer: Decomposer, site: Site) -> bool:
    block, (_, *counts, depth) = site.call["block_shape"], site.call.shape()
    split, axes = decomposer.add("RESHAPE", site.source(), shape=(*block, -1, *counts, depth)), len(block)
    spatial = _interleaved(range(axes + 1, 2 * axes + 1), range(axes))
    blocks = decomposer.add("TRANSPOSE", split, perm=(axes, *spatial, 2 * axes + 1))
    whole = decomposer.add("RESHAPE", blocks, shape=(-1, *map(operator.mul, counts, block), depth))
    begin = 0, *(before for before, _ in margins_of(site.call, "crops")), 0
    decomposer.add("SLICE", whole, to=site.result, begin=begin, size=site.call.output.extents)
    return True


def _nearest_integers(decomposer: Decomposer, site: Site) -> bool:
    if all_real(site):
        return False
    rows, columns = (
        decomposer.constant(nearest_sources(site.call, axis).astype(np.int32)) for axis in (1, 2)
    )
    decomposer.add(
        "GATHER", decomposer.add("GATHER", site.source(), columns, axis=2), rows, to=site.result, axis=1
    )
    return True


def _embedding(decomposer: Decomposer, site: Site) -> bool:
    """Only the rows that are looked up are dequantised."""
    lookups, table, stored = site.source(), site.call.input(1), site.constant(1)
    if table.kind is site.call.output.kind or stored is None:
        return False
    rows = decomposer.convert(decomposer.add("GATHER", decomposer.constant(stored), lookups), FLOAT)
    scale = decomposer.constant(np.asarray(scales(table, stored.ndim), np.float32))
    if table.channels and table.channels.axis == 0:
        scale = decomposer.add("GATHER", scale, lookups)
    decomposer.add(
        "MUL", decomposer.add("SUB", rows, decomposer.number(table.zero_point)), scale, to=site.result
    )
    return True


def _gather_elements(decomposer: Decomposer, site: Site) -> bool:
    """With its axis last, it is a GATHER in which each row has indices of its own."""
    (data, indices), shape, axis = site.operation.reads, site.call.shape(1), axis_of(site.call)
    extent, last = site.call.shape()[axis], len(shape) - 1
    within = replaced(shape, axis, extent)
    data = (
        data if all(map(agree, within, site.call.shape())) else sliced(decomposer, data, *map(slice, within))
    )
    zero, count = (decomposer.integer(each, site.call.input(1).kind) for each in (0, extent))
    negative = decomposer.add("LESS", indices, zero, to=TensorType(Kind.BOOL, None))
    indices = decomposer.add(
        "SELECT", negative, decomposer.add("ADD", indices, count), indices, to=site.call.input(1)
    )
    order = (*range(axis), *range(axis + 1, last + 1), axis)
    rows = (decomposer.add("TRANSPOSE", each, perm=order) for each in (data, indices))
    picked = decomposer.add("GATHER", *rows, axis=last, batch_dims=last)
    decomposer.add("TRANSPOSE", picked, to=site.result, perm=tuple(np.argsort(order).tolist()))
    return True


def _fill(decomposer: Decomposer, site: Site) -> bool:
    value = decomposer.add("RESHAPE", site.source(), shape=())
    decomposer.add("BROADCAST_TO", value, to=site.result, shape=site.call.output.extents)
    return True


def _zeros_like(decomposer: Decomposer, site: Site) -> bool:
    result = site.call.output
    zero = decomposer.tensor(result.with_shape(()), np.array(zero_of(site.call), result.dtype))
    decomposer.add("BROADCAST_TO", zero, to=site.result, shape=result.extents)
    return True


def _on_images(decomposition: Decomposition) -> Decomposition:
    return lambda decomposer, site: channels_last(decomposer, site) or decomposition(decomposer, site)


DECOMPOSITIONS: dict[str, Decomposition] = {
    "SPACE_TO_BATCH_ND": _on_images(_space_to_batch),
    "BATCH_TO_SPACE_ND": _on_images(_batch_to_space),
    "RESIZE_NEAREST_NEIGHBOR": _on_images(_nearest_integers),
    "EMBEDDING_LOOKUP": _embedding,
    "GATHER_ELEMENTS": _gather_elements,
    "FILL": _fill,
    "ZEROS_LIKE": _zeros_like,
}
