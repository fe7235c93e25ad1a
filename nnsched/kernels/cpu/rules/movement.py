"""Operations that move elements without looking at them."""

import math

from nnsched.graph.sizes import same
from nnsched.graph.types import Extents
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import View, copy_bytes, copying, filling, mapping
from nnsched.kernels.lowering.aliasing import JOINS, RESHAPES, joined_axis
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.kernels.lowering.views import SELECTIONS
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.families.padding import Mirror, pad_value, paddings


def _dense(view: View, shape: Extents) -> View:
    return view._replace(strides=dense_strides(shape, view.storage.size))


def _reshape(places: Places, site: Site) -> None:
    if not places.alias(site.result, places[site.source()]):
        copy_bytes(places.assembler, places[site.result], places[site.source()], site.call.output.nbytes)


def _rearrange(places: Places, site: Site) -> None:
    whole, selections = places.view(site.source()), SELECTIONS[site.operation.kind](site.call)
    size = whole.storage.size
    for index, each in zip(site.operation.outputs, selections, strict=True):
        source = View(whole.address + each.offset * size, [n * size for n in each.strides], whole.storage)
        if not (each.is_contiguous and places.alias(index, source.address)):
            copying(each.shape, _dense(places.view(index), each.shape), source).emit(places.assembler)


def _join(places: Places, site: Site) -> None:
    call, whole = site.call, places.view(site.result)
    axis = joined_axis(call)
    outer, row = math.prod(call.output.extents[:axis]), math.prod(places.stored_shape(site.result)[axis:])
    size, offset = whole.storage.size, 0
    for position, index in enumerate(site.operation.reads):
        shape = outer, math.prod(call.shape(position)[axis:])
        to = whole._replace(address=whole.address + offset, strides=(row * size, size))
        offset += shape[1] * size
        if index in places.windows:
            continue
        source = _dense(places.view(index), (outer, math.prod(places.stored_shape(index)[axis:])))
        if needs_requantization(call, position):
            mapping("IDENTITY", shape, to, [source]).emit(places.assembler)
        elif not same(source.address, to.address):
            with places.assembler.only_if(places.lies_apart(index, site.result)):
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
    **dict.fromkeys(SELECTIONS, Rule(_rearrange)),
    **dict.fromkeys(JOINS, Rule(_join, _can_join, takes_empty=True)),
    **dict.fromkeys(("PAD", "PAD_V2"), Rule(_pad, takes_empty=True)),
    "MIRROR_PAD": Rule(_mirror_pad),
}
