"""Operations that find the largest or smallest elements."""

import math

from nnsched.graph.sizes import hint_of, same
from nnsched.graph.types import Kind
from nnsched.kernels.cpu.native.searching import Search, Top, best_position, top
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.kernels.simd import target
from nnsched.kernels.simd.kernel import Call
from nnsched.ops.families.reduction import reduced_axes


def _is_ordered(site: Site) -> bool:
    """Whether kernels can compare the elements."""
    source = site.call.input()
    return is_real(source) if source.kind.is_float else source.kind is not Kind.UINT32


def _position(places: Places, site: Site) -> None:
    shape, (axis,) = site.call.shape(), reduced_axes(site.call)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    dtype, index_dtype = site.call.input().dtype, site.call.output.dtype
    variant = dtype.name, site.operation.kind == "ARGMAX", index_dtype.name, same(inner, 1)

    def part(start: int, stop: int) -> list[Call]:
        to = places[site.result] + start * inner * index_dtype.itemsize
        source = places[site.source()] + start * length * inner * dtype.itemsize
        return [best_position(Search(to, source, stop - start, length, inner), *variant)]

    places.assembler.share(outer, outer * (20 + 6 * length * inner // target.current().lanes), part)


def _top(places: Places, site: Site) -> None:
    call, length, k = site.call, site.call.shape()[-1], site.call["k"]
    tensors = *site.operation.outputs, site.source()
    rows, heap = math.prod(call.shape()[:-1]), places.assembler.scratch(8 * k)
    variant = call.input().dtype.name, call.outputs[1].dtype.name, bool(call["lower_index_first"])

    def part(start: int, stop: int) -> list[Call]:
        values, indices, source = (
            places[index] + start * type_.extents[-1] * type_.dtype.itemsize
            for index, type_ in zip(tensors, site.graph.types(tensors), strict=True)
        )
        return [top(Top(values, indices, source, heap, stop - start, length, k), *variant)]

    places.assembler.share(rows, rows * (4 * length + 40 * k * hint_of(length).bit_length()), part)


RULES = {
    **dict.fromkeys(("ARGMAX", "ARGMIN"), Rule(_position, _is_ordered)),
    "TOPK_V2": Rule(_top, lambda site: _is_ordered(site) and site.call.input().dtype.itemsize <= 4),
}
