"""Operations that move elements without looking at them."""

import math

from nnsched.kernels.cuda.assembler import STATUS, Assembler, Rule
from nnsched.kernels.cuda.native.elementwise import THREADS, Gather, gather
from nnsched.kernels.cuda.native.language import divisor
from nnsched.kernels.cuda.native.tensors import QUAD, Tensor
from nnsched.kernels.cuda.views import View, bits_of, convert, copy, dense, fill, unless_real, view_of
from nnsched.kernels.lowering.aliasing import JOINS, RESHAPES, joined_axis
from nnsched.kernels.lowering.sites import Site
from nnsched.kernels.lowering.views import SELECTIONS
from nnsched.ops.families.joining import needs_requantization
from nnsched.ops.families.padding import Mirror, pad_value, paddings


def _rearrange(assembler: Assembler, site: Site) -> None:
    type_, selections = site.call.input(), SELECTIONS[site.operation.kind](site.call)
    for index, each in zip(site.operation.outputs, selections, strict=True):
        if each.is_contiguous and not each.offset:
            assembler.alias(index, site.source())
        else:
            start = assembler[site.source()] + each.offset * type_.dtype.itemsize
            copy(
                assembler,
                each.shape,
                dense(assembler[index], type_, each.shape),
                View(start, type_, each.strides),
            )


def _join(assembler: Assembler, site: Site) -> None:
    call = site.call
    outer = math.prod(call.output.extents[: joined_axis(call)])
    to = dense(assembler[site.result], call.output, (outer, call.output.size // outer))
    for position, index in enumerate(site.operation.reads):
        shape = outer, call.input(position).size // outer
        source = dense(assembler[index], call.input(position), shape)
        (convert if needs_requantization(call, position) else copy)(assembler, shape, to, source)
        to = to.advanced(shape[1])


def _middle(assembler: Assembler, site: Site) -> View:
    """Where the input lies in a padded result."""
    view = view_of(assembler, site.result)
    for axis, (before, _) in enumerate(paddings(site.call)):
        view = view.along(axis, before)
    return view


def _pad(assembler: Assembler, site: Site) -> None:
    """Filling it all takes fewer launches than filling each margin."""
    fill(assembler, site.call.output.extents, view_of(assembler, site.result), pad_value(site.call).item())
    copy(assembler, site.call.shape(), _middle(assembler, site), view_of(assembler, site.source()))


def _mirror_pad(assembler: Assembler, site: Site) -> None:
    """Copies the middle, and then grows it by its own mirror images, one axis at a time."""
    shape, filled = list(site.call.shape()), _middle(assembler, site)
    skipped = int(site.call["mode"] == Mirror.REFLECT)
    copy(assembler, tuple(shape), filled, view_of(assembler, site.source()))
    for axis, (before, after) in enumerate(paddings(site.call)):
        for edge, outward, count in ((0, -1, before), (shape[axis] - 1, 1, after)):
            to = filled.along(axis, edge + outward, outward)
            source = filled.along(axis, edge - outward * skipped, -outward)
            copy(assembler, (*shape[:axis], count, *shape[axis + 1 :]), to, source)
        shape[axis] += before + after
        filled = filled.along(axis, -before)


def _data_and_indices(site: Site) -> tuple[int, int]:
    return (1, 0) if site.operation.kind == "EMBEDDING_LOOKUP" else (0, 1)


def _gather(assembler: Assembler, site: Site) -> None:
    call, (data, indices) = site.call, _data_and_indices(site)
    shape, index_type = call.shape(data), call.input(indices)
    axis = call.attrs.get("axis", 0) % len(shape)
    width = math.prod(shape[axis + 1 :])
    quads = math.ceil(width / QUAD)
    items = call.output.size // width * quads
    source, target, positions = (
        Tensor(assembler[index], int(width % QUAD == 0))
        for index in (site.source(data), site.result, site.source(indices))
    )
    failure = assembler.failure(
        f"{site.operation.origin}: an index is out of range for an extent of {shape[axis]}"
    )
    geometry = items, width, divisor(quads), divisor(index_type.size), shape[axis]
    record = Gather(source, target, positions, *geometry, STATUS, failure)
    assembler.launch(gather, record, items / THREADS, THREADS, bits_of(call.output), index_type.dtype.name)


def _gather_objection(site: Site) -> str | None:
    data, indices = map(site.call.input, _data_and_indices(site))
    if data.kind is not site.call.output.kind or indices.dtype.kind != "i":
        return "the GPU's gather takes signed indices, and does not change the type"
    return "the GPU's gather has no batch axes" if site.call.attrs.get("batch_dims") else None


RULES = {
    **dict.fromkeys(RESHAPES, Rule(lambda assembler, site: assembler.alias(site.result, site.source()))),
    **dict.fromkeys(SELECTIONS, Rule(_rearrange)),
    **dict.fromkeys(
        JOINS, Rule(_join, lambda site: unless_real(site) if site.call.output.kind.is_quantized else None)
    ),
    **dict.fromkeys(("PAD", "PAD_V2"), Rule(_pad)),
    **dict.fromkeys(("GATHER", "EMBEDDING_LOOKUP"), Rule(_gather, _gather_objection)),
    "MIRROR_PAD": Rule(_mirror_pad),
}
