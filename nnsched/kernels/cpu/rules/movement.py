"""Operations that move elements without looking at them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnsched.core.errors import BadDataError
from nnsched.graph.types import Array, Extents
from nnsched.kernels.cpu.native.moving import Gather, gather
from nnsched.kernels.cpu.places import JOINS, RESHAPES, Places, Rule, Site, all_real, joined_axis
from nnsched.kernels.cpu.strided import View, copy_bytes, copying, dense_strides, filling, mapping, storage_of
from nnsched.kernels.simd.kernel import Call as KernelCall
from nnsched.memory.pages import address_of
from nnsched.ops.families import blocks, rearranging
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.families.padding import pad_value, paddings
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Call

_VIEWS: dict[str, Callable[[Call, Array], Array]] = {
    "DEPTH_TO_SPACE": blocks.depth_to_space_view,
    "SPACE_TO_DEPTH": blocks.space_to_depth_view,
    "CHANNEL_SHUFFLE": rearranging.channel_shuffle_view,
    "TILE": rearranging.tile_view,
}
_DEFINED_AS_VIEWS = (
    "TRANSPOSE",
    "REVERSE",
    "BROADCAST_TO",
    "SLICE",
    "STRIDED_SLICE",
    "SPLIT",
    "SPLIT_V",
    "UNPACK",
)


def _dense(view: View, shape: Extents) -> View:
    return view._replace(strides=dense_strides(shape, view.storage.size))


def _reshape(places: Places, site: Site) -> None:
    if not places.alias(site.result, places[site.source()]):
        copy_bytes(places.assembler, places[site.result], places[site.source()], site.call.output.nbytes)


def _rearrange(places: Places, site: Site) -> None:
    """Lets the operation's definition view an array that is never touched, and copies by its strides."""
    kind, type_ = site.operation.kind, site.call.input()
    dummy = np.empty(type_.extents, type_.dtype)
    views = _VIEWS.get(kind, signature_of(kind).reference)(site.call, dummy)
    for index, view in zip(
        site.operation.outputs, views if isinstance(views, Sequence) else [views], strict=True
    ):
        if not view.size:
            continue
        assert np.may_share_memory(view, dummy)
        source = View(
            places[site.source()] + address_of(view) - address_of(dummy), view.strides, storage_of(type_)
        )
        if not (view.flags.c_contiguous and places.alias(index, source.address)):
            copying(view.shape, _dense(places.view(index), view.shape), source).emit(places.assembler)


def _join(places: Places, site: Site) -> None:
    call, whole = site.call, places.view(site.result)
    outer = math.prod(call.output.extents[: joined_axis(call)])
    size, offset = whole.storage.size, 0
    for position, index in enumerate(site.operation.reads):
        shape = outer, call.input(position).size // outer
        to = whole._replace(address=whole.address + offset, strides=(call.output.nbytes // outer, size))
        offset += shape[1] * size
        if index in places.windows:
            continue
        source = _dense(places.view(index), shape)
        if needs_requantization(call, position):
            mapping("IDENTITY", shape, to, [source]).emit(places.assembler)
        elif source.address != to.address:
            copying(shape, to, source).emit(places.assembler)


def _can_join(site: Site) -> bool:
    return all_real(site) or not site.call.output.kind.is_quantized


def _pad(places: Places, site: Site) -> None:
    """Peels the margins off one axis at a time, and copies into what is left."""
    shape, rest = list(site.call.output.extents), places.view(site.result)
    for axis, (before, after) in enumerate(paddings(site.call)):
        for start, count in ((0, before), (shape[axis] - after, after)):
            margin = rest._replace(address=rest.address + start * rest.strides[axis])
            slab = (*shape[:axis], count, *shape[axis + 1 :])
            filling(places.assembler, slab, margin, pad_value(site.call).item()).emit(places.assembler)
        shape[axis] -= before + after
        rest = rest._replace(address=rest.address + before * rest.strides[axis])
    copying(tuple(shape), rest, places.view(site.source())).emit(places.assembler)


def _data_and_indices(site: Site) -> tuple[int, int]:
    return (0, 1) if site.operation.kind == "GATHER" else (1, 0)


def _gather(places: Places, site: Site) -> None:
    call, assembler = site.call, places.assembler
    data, indices = _data_and_indices(site)
    shape, index_type = call.shape(data), call.input(indices)
    axis = call.attrs.get("axis", 0) % len(shape)
    tables, row_bytes = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * call.output.dtype.itemsize
    message = f"{site.operation.origin}: an index is out of range for an extent of {shape[axis]}"

    def part(start: int, stop: int) -> list[KernelCall]:
        first_index = places[site.source(indices)] + start * index_type.dtype.itemsize
        to = places[site.result] + start * row_bytes
        record = Gather(
            to, places[site.source(data)], first_index, stop - start, tables, shape[axis], row_bytes
        )
        return [assembler.fallible(gather(record, index_type.dtype.name), lambda _: BadDataError(message))]

    assembler.share(index_type.size, call.output.nbytes / 8, part, step=1 if tables == 1 else index_type.size)


def _can_gather(site: Site) -> bool:
    data, indices = map(site.call.input, _data_and_indices(site))
    plain = data.kind is site.call.output.kind and not site.call.attrs.get("batch_dims")
    return plain and indices.dtype.kind == "i"


RULES = {
    **dict.fromkeys(RESHAPES, Rule(_reshape)),
    **dict.fromkeys((*_VIEWS, *_DEFINED_AS_VIEWS), Rule(_rearrange)),
    **dict.fromkeys(JOINS, Rule(_join, _can_join)),
    **dict.fromkeys(("PAD", "PAD_V2"), Rule(_pad)),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), Rule(_gather, _can_gather)),
}
