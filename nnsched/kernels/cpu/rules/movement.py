"""Operations that move elements without looking at them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnsched.graph.types import Array, Extents
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copy_bytes, copying, filling, mapping, storage_of
from nnsched.kernels.lowering.aliasing import JOINS, RESHAPES, joined_axis
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.memory.pages import address_of
from nnsched.ops.families import blocks, rearranging
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.families.padding import Mirror, pad_value, paddings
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
            margin, slab = _along(rest, axis, start), (*shape[:axis], count, *shape[axis + 1 :])
            filling(places.assembler, slab, margin, pad_value(site.call).item()).emit(places.assembler)
        shape[axis] -= before + after
        rest = _along(rest, axis, before)
    copying(tuple(shape), rest, places.view(site.source())).emit(places.assembler)


def _mirror_pad(places: Places, site: Site) -> None:
    """Copies the middle, and then grows it by its own mirror images, from the last axis to the first."""
    shape, margins, whole = list(site.call.shape()), paddings(site.call), places.view(site.result)
    inset = sum(before * stride for (before, _), stride in zip(margins, whole.strides, strict=True))
    filled, skipped = whole._replace(address=whole.address + inset), int(site.call["mode"] == Mirror.REFLECT)
    copying(tuple(shape), filled, places.view(site.source())).emit(places.assembler)
    for axis, (before, after) in reversed(list(enumerate(margins))):
        for edge, outward, count in ((0, -1, before), (shape[axis] - 1, 1, after)):
            to = _along(filled, axis, edge + outward, outward)
            source = _along(filled, axis, edge - outward * skipped, -outward)
            copying((*shape[:axis], count, *shape[axis + 1 :]), to, source).emit(places.assembler)
        shape[axis] += before + after
        filled = _along(filled, axis, -before)


def _along(view: View, axis: int, start: int, step: int = 1) -> View:
    strides = [stride * step if at == axis else stride for at, stride in enumerate(view.strides)]
    return view._replace(address=view.address + start * view.strides[axis], strides=strides)


RULES = {
    **dict.fromkeys(RESHAPES, Rule(_reshape)),
    **dict.fromkeys((*_VIEWS, *_DEFINED_AS_VIEWS), Rule(_rearrange)),
    **dict.fromkeys(JOINS, Rule(_join, _can_join)),
    **dict.fromkeys(("PAD", "PAD_V2"), Rule(_pad)),
    "MIRROR_PAD": Rule(_mirror_pad),
}
