"""Operations that move elements to or from positions that are data."""

import math

from nnsched.core.errors import BadDataError
from nnsched.graph.sizes import is_fixed, larger, same
from nnsched.kernels.cpu.commands import failing
from nnsched.kernels.cpu.native.moving import Append, Gather, Update, append, gather, update
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.rules.embedding import emit_tied, tied_layer
from nnsched.kernels.cpu.strided import copy_bytes
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.cache import MISPLACED


def _data_and_indices(site: Site) -> tuple[int, int]:
    return (1, 0) if site.operation.kind == "EMBEDDING_LOOKUP" else (0, 1)


def _gather(places: Places, site: Site) -> None:
    call, assembler, (data, indices) = site.call, places.assembler, _data_and_indices(site)
    if layer := tied_layer(places, site, data):
        emit_tied(places, site, indices, layer)
        return
    shape, index_type = call.shape(data), call.input(indices)
    axis = call.attrs.get("axis", 0) % len(shape)
    depth = index_type.extents[-1] if site.operation.kind == "GATHER_ND" else 1
    batch_dims = call.attrs.get("batch_dims", 0)
    batch_dims += len(index_type.extents) * (batch_dims < 0)
    tables, extents, count = (
        math.prod(shape[:axis]),
        shape[axis : axis + depth],
        math.prod(
            index_type.extents[batch_dims : len(index_type.extents) - (site.operation.kind == "GATHER_ND")]
        ),
    )
    row_bytes = math.prod(shape[axis + depth :]) * call.output.dtype.itemsize
    geometry = (
        tables,
        math.prod(shape[batch_dims:axis]),
        assembler.numbers(extents, "int64"),
        depth,
        row_bytes,
    )
    limits = f" for an extent of {' by '.join(map(str, extents))}" if is_fixed(*extents) else ""
    message = f"{site.operation.origin}: an index is out of range{limits}"

    def part(start: int, stop: int) -> list[Call]:
        first_index = places[site.source(indices)] + start * depth * index_type.dtype.itemsize
        to = places[site.result] + start * row_bytes
        record = Gather(to, places[site.source(data)], first_index, stop - start, *geometry)
        return [assembler.fallible(gather(record, index_type.dtype.name), failing(BadDataError, message))]

    assembler.share(count, call.output.nbytes // 8, part, step=1 if same(tables, 1) else larger(count, 1))


def _can_gather(site: Site) -> bool:
    data, indices = map(site.call.input, _data_and_indices(site))
    return data.kind is site.call.output.kind and indices.dtype.kind == "i"


def _update_slice(places: Places, site: Site) -> None:
    call, assembler, result = site.call, places.assembler, places[site.result]
    shape, patch, size = call.shape(), call.shape(1), call.output.dtype.itemsize
    data, source, starts = (places[index] for index in site.operation.reads)
    # From the last axis that the patch does not fill, its elements are neighbours in the result too.
    outer = max((at for at, extent in enumerate(shape) if not same(extent, patch[at])), default=0)
    axes = zip(shape, patch, dense_strides(shape, size), strict=True)
    table = assembler.numbers([each for axis in axes for each in axis], "int64")
    runs = outer, math.prod(patch[:outer]), math.prod(patch[outer:]) * size
    copy_bytes(assembler, result, data, call.output.nbytes)
    record = Update(
        result, source, starts, table, len(shape), *runs, places.journal_for(site.result, *runs[1:])
    )
    assembler.command([[update(record, call.input(2).dtype.name)]], call.input(1).nbytes // 8)


def _append_rows(places: Places, site: Site) -> None:
    """It is one task, since it may write to the journal."""
    (batch, heads, length, depth), assembler = site.call.output.extents, places.assembler
    held, added, row_bytes = (
        site.call.shape()[2],
        site.call.shape(1)[2],
        depth * site.call.output.dtype.itemsize,
    )
    to, past, new, starts = (places[index] for index in (site.result, *site.operation.reads))
    to_plane, past_plane = (
        places.stored_shape(index)[2] * row_bytes for index in (site.result, site.source())
    )
    journal = places.journal_for(site.result, batch * heads, added * row_bytes)
    record = Append(
        to, past, new, starts, journal, to_plane, past_plane, batch, heads, held, added, length, row_bytes
    )
    message = f"{site.operation.origin}: {MISPLACED}"
    moved = added + (length - added) * places.lies_apart(site.source(), site.result)
    call = assembler.fallible(append(record), failing(BadDataError, message))
    assembler.command([[call]], batch * heads * moved * row_bytes // 8)


RULES = {
    "APPEND_ROWS": Rule(_append_rows, takes_empty=True),
    **dict.fromkeys(
        ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"), Rule(_gather, _can_gather, takes_empty=True)
    ),
    "DYNAMIC_UPDATE_SLICE": Rule(_update_slice, lambda site: site.call.input(2).dtype.kind == "i"),
}
