"""Operations that write at positions that are data."""

import math

from nnsched.core.errors import BadDataError
from nnsched.graph.sizes import is_fixed, larger
from nnsched.graph.types import Extents, Kind, TensorType
from nnsched.kernels.cpu.commands import Failure, failing
from nnsched.kernels.cpu.native.scattering import ScatterElements, ScatterRows, scatter_elements, scatter_rows
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.strided import copy_bytes, filling, mapping, view_of
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import Address
from nnsched.ops.families.elements import Combine
from nnsched.ops.movement import axis_of, replaced

_ROW_PART = 512
"""Tasks share each row, since two updates may go to the same one. A shorter part would waste the cache."""


def _variant(combine: Combine, type_: TensorType) -> tuple[str, str]:
    """To replace elements, one kernel serves all types of a size."""
    return combine.name, type_.dtype.name if combine else f"int{8 * type_.dtype.itemsize}"


def _out_of_range(site: Site, extents: Extents) -> Failure:
    limits = f" for an extent of {' by '.join(map(str, extents))}" if is_fixed(*extents) else ""
    message = f"{site.operation.origin}: an index is out of range{limits}"
    return failing(BadDataError, message)


def _write_rows(
    places: Places, site: Site, to: Address, updates: Address, type_: TensorType, combine: Combine
) -> None:
    assembler, shape, size = places.assembler, site.call.output.extents, type_.dtype.itemsize
    is_update = site.operation.kind == "UPDATE_ND"
    indices = site.source(1 if is_update else 0)
    index_type = site.graph.tensors[indices].type
    count, depth = math.prod(index_type.extents[:-1]), int(index_type.extents[-1])
    width, failure = math.prod(shape[depth:]), _out_of_range(site, shape[:depth])
    geometry = places[indices], count, assembler.numbers(shape[:depth], "int64"), depth, width * size

    journal = places.journal_for(site.result, count, width * size)

    def part(start: int, stop: int) -> list[Call]:
        record = ScatterRows(to + start * size, updates + start * size, *geometry, stop - start, journal)
        call = scatter_rows(record, *_variant(combine, type_), index_type.dtype.name, is_update)
        return [assembler.fallible(call, failure)]

    assembler.share(
        width, count * (8 + width * size // 8), part, step=larger(width, 1) if journal else _ROW_PART
    )


def _update_nd(places: Places, site: Site) -> None:
    call, to = site.call, places[site.result]
    copy_bytes(places.assembler, to, places[site.source()], call.output.nbytes)
    _write_rows(places, site, to, places[site.source(2)], call.output, Combine(call["combine"]))


def _scatter_nd(places: Places, site: Site) -> None:
    """Quantised values and float16 are summed in float32."""
    assembler, types = places.assembler, (site.call.input(1), site.call.output)
    kind, (given, total) = types[1].kind, (each.with_shape((each.size,)) for each in types)
    updates, result = stored = view_of(places[site.source(1)], given), view_of(places[site.result], total)
    if is_widened := kind.is_quantized or kind is Kind.FLOAT16:
        given, total = (TensorType(Kind.FLOAT32, each.shape) for each in (given, total))
        updates, result = (view_of(assembler.buffer(each.nbytes), each) for each in (given, total))
        mapping("IDENTITY", given.extents, updates, stored[:1]).emit(assembler)
    filling(assembler, total.extents, result, 0).emit(assembler)
    combine = Combine.MAX if kind is Kind.BOOL else Combine.ADD
    _write_rows(places, site, result.address, updates.address, total, combine)
    if is_widened:
        mapping("IDENTITY", total.extents, stored[1], [result]).emit(assembler)


def _scatter_elements(places: Places, site: Site) -> None:
    call, assembler, axis, to = site.call, places.assembler, axis_of(site.call), places[site.result]
    data, indices, updates = (places[index] for index in site.operation.reads)
    shape, extent, strides = (
        call.shape(1),
        call.shape()[axis],
        dense_strides(call.shape(), call.output.dtype.itemsize),
    )
    steps, failure = replaced(strides, axis, 0), _out_of_range(site, (extent,))
    axes = [each for at in reversed(range(len(shape) - 1)) for each in (shape[at], steps[at])]
    geometry = (
        assembler.numbers(axes or [0], "int64"),
        len(shape) - 1,
        shape[-1],
        steps[-1],
        extent,
        strides[axis],
    )
    rows = math.prod(shape[axis:-1])  # These may meet in the target, so one task takes them all.

    def part(start: int, stop: int) -> list[Call]:
        record = ScatterElements(to, updates, indices, start * rows, stop * rows, *geometry)
        variant = *_variant(Combine(call["combine"]), call.output), call.input(1).dtype.name
        return [assembler.fallible(scatter_elements(record, *variant), failure)]

    copy_bytes(assembler, to, data, call.output.nbytes)
    assembler.share(math.prod(shape[:axis]), 4 * call.input(1).size, part)


def _can_compute(type_: TensorType) -> bool:
    return is_real(type_) or not (type_.kind.is_float or type_.kind.is_quantized)


def _can_combine(site: Site) -> bool:
    return not site.call["combine"] or _can_compute(site.call.output)


RULES = {
    "UPDATE_ND": Rule(
        _update_nd, lambda site: _can_combine(site) and site.call.shape(1)[-1] > 0, takes_empty=True
    ),
    "SCATTER_ELEMENTS": Rule(_scatter_elements, _can_combine, takes_empty=True),
    "SCATTER_ND": Rule(
        _scatter_nd,
        lambda site: all(map(_can_compute, (site.call.input(1), site.call.output))),
        takes_empty=True,
    ),
}
