"""Looks up rows of packed weights, so that an embedding and the layer that it is tied to share one copy."""

from collections.abc import Callable

from nnsched.core.errors import BadDataError
from nnsched.kernels.cpu.commands import failing
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.cpu.layers.blockwise import Packing
from nnsched.kernels.cpu.layers.matrix import MatrixEngine, is_large_and_dense
from nnsched.kernels.cpu.native.blockwise import Lookup, blockwise_rows
from nnsched.kernels.cpu.native.embedding import Embed, Section, packed_rows
from nnsched.kernels.cpu.places import Places, Rule
from nnsched.kernels.cpu.tasks import Span
from nnsched.kernels.lowering.constants import memory_of
from nnsched.kernels.lowering.layer import Layer, blockwise_weights
from nnsched.kernels.lowering.sites import Site, is_real
from nnsched.kernels.simd.access import size_of
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import Address


def _share_rows(
    places: Places, site: Site, position: int, extents: tuple[int, int], make: Callable[..., Call]
) -> None:
    """`position` is that of the indices. `make` takes the start of a kernel's record, and then its types."""
    assembler, result, (rows, depth) = places.assembler, site.call.output, extents
    indices: Address
    if (given := site.call.inputs[position]) is None:
        indices, count, dtype = assembler.numbers(range(rows)), rows, "int32"
    else:
        indices, count, dtype = places[site.source(position)], given.size, given.dtype.name
    message = f"{site.operation.origin}: an index is out of range for an extent of {rows}"

    def part(start: int, stop: int) -> list[Call]:
        to = places[site.result] + start * depth * result.dtype.itemsize
        call = make((to, indices + start * size_of(dtype), stop - start, *extents), dtype, result.dtype.name)
        return [assembler.fallible(call, failing(BadDataError, message))]

    assembler.share(count, 4 * result.size, part)


def _blockwise(places: Places, site: Site) -> None:
    weights = blockwise_weights(site)
    packing, blocks = Packing(weights), weights.blocks
    rest = blocks.size, packing.panels(places.assembler)

    def make(start: tuple[int, ...], *types: str) -> Call:
        return blockwise_rows(Lookup._make((*start, *rest)), packing.codes, *types)

    _share_rows(places, site, 0, (blocks.rows, blocks.depth), make)


def tied_layer(places: Places, site: Site, position: int) -> Layer | None:
    """A layer whose weights are the table at that position of a look-up of whole rows."""
    table, attrs = site.constant(position), site.call.attrs
    if table is None or table.ndim != 2 or attrs.get("axis", 0) % 2 or attrs.get("batch_dims"):
        return None
    if site.operation.kind == "GATHER_ND" or not is_real(site.call.output):
        return None
    layers = filter(is_large_and_dense, places.layers)
    return next(
        (each for each in layers if memory_of(each.weights.filter[:, 0, 0]) == memory_of(table)), None
    )


def emit_tied(places: Places, site: Site, position: int, layer: Layer) -> None:
    """`position` is that of the indices."""
    engine, rows, depth = MatrixEngine(layer), layer.outputs, layer.inputs
    address = engine.packed(places.assembler)
    sections = [
        Section(
            address + offset, each.channels.start, each.panel_channels, each.panel_bytes(engine.dot, depth)
        )
        for each, offset in tiles.panels_within(rows, Span(0, rows), engine.dot, depth)
    ]

    def make(start: tuple[int, ...], *types: str) -> Call:
        return packed_rows(Embed._make((*start, sections[0], sections[-1])), engine.dot.weights, *types)

    _share_rows(places, site, position, (rows, depth), make)


RULES = {
    "BLOCKWISE_GATHER": Rule(
        _blockwise, lambda site: site.are_constant([1, 2, 3]) and is_real(site.call.output)
    )
}
