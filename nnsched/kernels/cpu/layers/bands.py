"""Writes out the tasks of a chain: for each band, the calls that pad, convert and compute it."""

import itertools
from collections.abc import Sequence

from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers.chains import Chain, Rows, reads_in_place, source_rows
from nnsched.kernels.cpu.layers.engine import NO_IMAGE, Band, Engine, Image, dense_image, format_of
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.places import Places
from nnsched.kernels.cpu.strided import View, filling, mapping
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import size_of
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import SCRATCH
from nnsched.memory import pages
from nnsched.memory.preference import round_up


def emit_chain(places: Places, chain: Chain) -> None:
    shape = chain.engines[-1].layer.shape
    bands = [
        range(shape.down.target)[top:][: chain.band_rows]
        for top in range(0, shape.down.target, chain.band_rows)
    ]
    pieces = itertools.product(range(shape.batch), bands, chain.slices)
    places.assembler.command([_task(places, chain, *piece) for piece in pieces], chain.work)


def _tensor(places: Places, index: int, width: int, channels: int) -> Image:
    format_ = format_of(places.graph.tensors[index].type)
    if index not in places.windows:
        return dense_image(places[index], width, channels, format_)
    whole, first = places.windows[index]
    return dense_image(places[whole], width, places.graph.tensors[whole].type.extents[-1], format_).moved(
        channels=first
    )


def _task(places: Places, chain: Chain, picture: int, band: range, part: range) -> list[Call]:
    engines, assembler = chain.engines, places.assembler
    needs = source_rows(engines, band)
    outputs = [part if len(chain.slices) > 1 else range(engine.layer.outputs) for engine in engines]
    inputs = [
        own if engine.is_channelwise else range(engine.layer.inputs)
        for engine, own in zip(engines, outputs, strict=True)
    ]
    first, last = engines[0].layer, engines[-1].layer
    source = _tensor(places, first.source, first.shape.across.source, first.inputs)
    source = source.moved(picture * first.shape.down.source + needs[0].real.start, 0, inputs[0].start)
    sources = _buffers(assembler, engines, needs, inputs)
    insides = [
        image.moved(rows.real.start - rows.padded.start, engine.layer.shape.across.before)
        for engine, image, rows in zip(engines, sources, needs, strict=True)
    ]
    result = _tensor(places, last.target, last.shape.across.target, last.outputs)
    targets = [
        *insides[1:],
        result.moved(picture * last.shape.down.target + band.start, 0, outputs[-1].start),
    ]
    calls = []
    if reads_in_place(engines[0]):
        sources[0] = source
    else:
        calls += _imported(insides[0], source, len(needs[0].real), first.shape.across.source, len(inputs[0]))
    for at, (engine, made) in enumerate(
        zip(engines, [*(rows.real for rows in needs[1:]), band], strict=True)
    ):
        if not made:  # The next layer sees only padding.
            continue
        layer, residual = engine.layer, NO_IMAGE
        if layer.residual is not None:
            residual = _tensor(places, layer.residual, layer.shape.across.target, layer.residual_channels)
            residual = residual.moved(picture * layer.shape.down.target + made.start, 0, outputs[at].start)
        if sources[at] is not source:
            calls += _padding(assembler, engine, sources[at], needs[at], len(inputs[at]))
        calls += engine.calls(assembler, Band(sources[at], targets[at], residual, len(made), outputs[at]))
    return calls


def _buffers(
    assembler: Assembler, engines: Sequence[Engine], needs: list[Rows], inputs: list[range]
) -> list[Image]:
    """Each layer's source, in the two halves of the thread's scratch by turns."""
    extents = [(len(rows.padded), len(channels)) for rows, channels in zip(needs, inputs, strict=True)]
    sizes = [engine.source_image(SCRATCH, *each)[1] for engine, each in zip(engines, extents, strict=True)]
    sizes[0] *= not reads_in_place(engines[0])
    half = round_up(max(sizes[::2]), pages.ALIGNMENT)
    start = assembler.scratch(half + max(sizes[1::2], default=0))
    return [engine.source_image(start + at % 2 * half, *extents[at])[0] for at, engine in enumerate(engines)]


def _view(image: Image) -> View:
    """By row, vector, pixel and lane."""
    dtype = image.format.dtype
    return View(image.address, (image.row, image.block, image.pixel, size_of(dtype)), Storage(dtype))


def _imported(to: Image, source: Image, rows: int, width: int, channels: int) -> list[Call]:
    lanes, shift = target.current().lanes, to.format.zero - source.format.zero
    whole, rest = divmod(channels, lanes)
    parts = [(0, (rows, whole, width, lanes)), (whole * lanes, (rows, 1, width, rest))]
    if to.block == lanes * size_of(to.format.dtype):
        parts = [(0, (rows, 1, width, channels))]
    formula = "IDENTITY" if source.format.dtype.startswith("float") else "SHIFT"
    return [
        call
        for first, shape in parts
        for call in mapping(
            formula,
            shape,
            _view(to.moved(channels=first)),
            [_view(source.moved(channels=first))],
            exact=True,
            alpha=shift,
        ).calls()
    ]


def _padding(assembler: Assembler, engine: Engine, image: Image, rows: Rows, channels: int) -> list[Call]:
    across, lanes, width = engine.layer.shape.across, target.current().lanes, engine.padded_width
    top, right = rows.real.start - rows.padded.start, across.before + across.source
    bottom = top + len(rows.real)
    margins = [
        (0, top, 0, width),
        (bottom, len(rows.padded) - bottom, 0, width),
        (top, len(rows.real), 0, across.before),
        (top, len(rows.real), right, width - right),
    ]
    planes, depth = (-(-channels // lanes), lanes) if engine.is_channelwise else (1, channels)
    calls = []
    for y, height, x, length in margins:
        if height and length:
            view = _view(image.moved(y, x))
            view = view._replace(strides=(image.block, image.row, image.pixel, view.storage.size))
            calls += filling(assembler, (planes, height, length, depth), view, image.format.zero).calls()
    return calls
