"""Writes out the tasks of a chain: for each band, the calls that pad, convert and compute it."""

from collections.abc import Sequence

from nnsched.kernels.cpu.assembler import Assembler, Series, Task, series
from nnsched.kernels.cpu.layers.chains import Chain, Rows, reads_in_place, source_rows
from nnsched.kernels.cpu.layers.engine import NO_IMAGE, Band, Engine, Image, dense_image, format_of
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.places import Places
from nnsched.kernels.cpu.rules.rounding import extremes_of
from nnsched.kernels.cpu.strided import View, filling, mapping
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import size_of
from nnsched.kernels.simd.kernel import Call
from nnsched.kernels.simd.records import SCRATCH, Address
from nnsched.memory import pages
from nnsched.memory.preference import round_up


def emit_chain(places: Places, chain: Chain) -> None:
    """Pictures differ only in their addresses, as do the whole bands of a chain without padding."""
    shape, tasks = chain.engines[-1].layer.shape, list[Task | Series]()
    rows = range(shape.down.target)
    bands = [rows[top : top + chain.band_rows] for top in rows[:: chain.band_rows]]

    def tasks_of(picture: int, some: Sequence[range]) -> list[Task]:
        return [_task(places, chain, picture, band, part) for band in some for part in chain.slices]

    if shape.batch == 1 and all(engine.layer.is_pointwise for engine in chain.engines):
        whole = len(rows) // chain.band_rows
        tasks += [*series(whole, lambda at: tasks_of(0, [bands[at]])), *tasks_of(0, bands[whole:])]
    else:
        tasks += series(shape.batch, lambda picture: tasks_of(picture, bands))
    places.assembler.command(tasks, chain.work)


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
    heights = [len(made) for made in (*(rows.real for rows in needs[1:]), band)]
    spare_bytes = max(engine.spare_bytes(rows) for engine, rows in zip(engines, heights, strict=True))
    sources, spare = _buffers(assembler, engines, needs, inputs, spare_bytes)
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
        extremes = extremes_of(places, layer.source) if layer.rounding == "whole" else None
        own = Band(sources[at], targets[at], residual, len(made), outputs[at], spare, extremes)
        calls += engine.calls(assembler, own)
    return calls


def _buffers(
    assembler: Assembler, engines: Sequence[Engine], needs: list[Rows], inputs: list[range], spare: int
) -> tuple[list[Image], Address]:
    """Each layer's source, in the two halves of the thread's scratch by turns, and the spare room after."""
    extents = [(len(rows.padded), len(channels)) for rows, channels in zip(needs, inputs, strict=True)]
    sizes = [engine.source_image(SCRATCH, *each)[1] for engine, each in zip(engines, extents, strict=True)]
    sizes[0] *= not reads_in_place(engines[0])
    half, other = (round_up(max(sizes[turn::2], default=0), pages.ALIGNMENT) for turn in (0, 1))
    start = assembler.scratch(half + other + spare)
    images = [
        engine.source_image(start + at % 2 * half, *extents[at])[0] for at, engine in enumerate(engines)
    ]
    return images, start + half + other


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
