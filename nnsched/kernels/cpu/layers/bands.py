"""Writes out the tasks of a chain: for each band, the calls that pad, convert and compute it."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from nnsched.graph.sizes import choose, divide_up, equal, is_fixed, larger, less, same, smaller
from nnsched.kernels.cpu.assembler import Assembler
from nnsched.kernels.cpu.layers.chains import Chain, Rows, open_cuts, reads_in_place, source_rows
from nnsched.kernels.cpu.layers.engine import NO_IMAGE, Band, Engine, Image, dense_image, format_of
from nnsched.kernels.cpu.native.numbers import Storage
from nnsched.kernels.cpu.places import Places
from nnsched.kernels.cpu.rules.rounding import extremes_of
from nnsched.kernels.cpu.strided import View, filling, mapping
from nnsched.kernels.cpu.tasks import Series, Span, Step, Task, series, when
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import size_of
from nnsched.kernels.simd.records import SCRATCH, Address
from nnsched.memory import pages
from nnsched.memory.preference import round_up


def emit_chain(places: Places, chain: Chain) -> None:
    for layer in (engine.layer for engine in chain.engines):
        if layer.rounding == "whole":
            extremes_of(places, layer.source)  # This is a command of its own.
    with places.assembler.only_if(less(0, chain.engines[-1].layer.target_type.size)):
        (_emit_open if chain.example else _emit_fixed)(places, chain)


def _emit_fixed(places: Places, chain: Chain) -> None:
    """Pictures differ only in their addresses, as do the whole bands of a chain without padding."""
    shape, tasks = chain.engines[-1].layer.shape, list[Task | Series]()
    height, rows = shape.down.target, chain.band_rows
    bands = [Span(top, min(top + rows, height)) for top in range(0, height, rows)]
    parts = chain.slices if len(chain.slices) > 1 else [None]

    def tasks_of(picture: int, some: Sequence[Span]) -> list[Task]:
        return [_task(places, chain.engines, picture, band, part) for band in some for part in parts]

    def grouped(count: int, make: Callable[[int], list[Task]]) -> Sequence[Task | Series]:
        """A tensor of fixed shape may still lie at an open offset in another."""
        layers = [engine.layer for engine in chain.engines]
        tensors = [layers[0].source, layers[-1].target, *(each.residual for each in layers)]
        homes = [places.windows.get(index, (index,))[0] for index in tensors if index is not None]
        if is_fixed(*(places[index] for index in homes)):
            return series(count, make)
        return [task for at in range(count) for task in make(at)]

    if shape.batch == 1 and all(engine.layer.is_pointwise for engine in chain.engines):
        whole = height // rows
        tasks += [*grouped(whole, lambda at: tasks_of(0, [bands[at]])), *tasks_of(0, bands[whole:])]
    else:
        tasks += grouped(shape.batch, lambda picture: tasks_of(picture, bands))
    places.assembler.command(tasks, chain.work)


def _emit_open(places: Places, chain: Chain) -> None:
    last, cuts = chain.engines[-1].layer, open_cuts(chain, places.assembler)
    height = last.shape.down.target
    bands = divide_up(height, cuts.band_rows)

    def task(number: int) -> Task:
        # The slices of a band follow one another, so that its source stays in cache.
        whole, at = (number, 0) if same(cuts.slices, 1) else divmod(number, cuts.slices)
        picture, band = (0, whole) if same(last.shape.batch, 1) else divmod(whole, bands)
        top, first = band * cuts.band_rows, at * cuts.slice_channels
        part = Span(first, choose(equal(at + 1, cuts.slices), last.outputs, first + cuts.slice_channels))
        rows = Span(top, smaller(top + cuts.band_rows, height))
        return _task(places, chain.engines, picture, rows, None if same(cuts.slices, 1) else part)

    places.assembler.grid(last.shape.batch * bands * cuts.slices, cuts.work, task)


def _tensor(places: Places, index: int, width: int, channels: int) -> Image:
    format_ = format_of(places.graph.tensors[index].type)
    if index not in places.windows:
        return dense_image(places[index], width, channels, format_)
    whole, first = places.windows[index]
    return dense_image(places[whole], width, places.graph.tensors[whole].type.extents[-1], format_).moved(
        channels=first
    )


def _task(
    places: Places, engines: Sequence[Engine], picture: int, band: Span, part: Span | None
) -> list[Step]:
    """`part` is a slice of the output's channels, or None for them all."""
    assembler, needs = places.assembler, source_rows(engines, band)
    outputs = [part or Span(0, engine.layer.outputs) for engine in engines]
    inputs = [
        own if engine.is_channelwise else Span(0, engine.layer.inputs)
        for engine, own in zip(engines, outputs, strict=True)
    ]
    first, last = engines[0].layer, engines[-1].layer
    source = _tensor(places, first.source, first.shape.across.source, first.inputs)
    source = source.moved(picture * first.shape.down.source + needs[0].real.start, 0, inputs[0].start)
    made = [*(rows.real for rows in needs[1:]), band]
    spare_bytes = reduce(
        larger, (each.spare_bytes(rows.size) for each, rows in zip(engines, made, strict=True))
    )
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
    calls: list[Step] = []
    if reads_in_place(engines[0]):
        sources[0] = source
    else:
        extents = needs[0].real.size, first.shape.across.source, inputs[0].size
        calls += _imported(assembler, insides[0], source, *extents)

    def layer_calls(at: int) -> list[Step]:
        engine, layer, residual = engines[at], engines[at].layer, NO_IMAGE
        if layer.residual is not None:
            residual = _tensor(places, layer.residual, layer.shape.across.target, layer.residual_channels)
            residual = residual.moved(
                picture * layer.shape.down.target + made[at].start, 0, outputs[at].start
            )
        in_place = sources[at] is source
        padding = [] if in_place else _padding(assembler, engine, sources[at], needs[at], inputs[at].size)
        extremes = extremes_of(places, layer.source) if layer.rounding == "whole" else None
        images = sources[at], targets[at], residual
        own = Band(*images, made[at].size, outputs[at], spare, extremes, engine.slopes(assembler))
        return padding + engine.calls(assembler, own)

    for at, rows in enumerate(made):  # A layer makes no rows if the next sees only padding.
        calls += when(1 if rows is band else less(0, rows.size), partial(layer_calls, at))
    return calls


def _buffers(
    assembler: Assembler, engines: Sequence[Engine], needs: list[Rows], inputs: list[Span], spare: int
) -> tuple[list[Image], Address]:
    """Each layer's source, in the two halves of the thread's scratch by turns, and the spare room after."""
    extents = [(rows.padded.size, channels.size) for rows, channels in zip(needs, inputs, strict=True)]
    sizes = [engine.source_image(SCRATCH, *each)[1] for engine, each in zip(engines, extents, strict=True)]
    sizes[0] *= not reads_in_place(engines[0])
    half, other = (round_up(reduce(larger, sizes[turn::2] or [0]), pages.ALIGNMENT) for turn in (0, 1))
    start = assembler.scratch(half + other + spare)
    images = [
        engine.source_image(start + at % 2 * half, *extents[at])[0] for at, engine in enumerate(engines)
    ]
    return images, start + half + other


def _view(image: Image) -> View:
    """By row, vector, pixel and lane."""
    dtype = image.format.dtype
    return View(image.address, (image.row, image.block, image.pixel, size_of(dtype)), Storage(dtype))


def _imported(
    assembler: Assembler, to: Image, source: Image, rows: int, width: int, channels: int
) -> list[Step]:
    lanes, shift = target.current().lanes, to.format.zero - source.format.zero
    whole, rest = divmod(channels, lanes)
    parts = [(0, (rows, whole, width, lanes)), (whole * lanes, (rows, 1, width, rest))]
    if same(to.block, lanes * size_of(to.format.dtype)):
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
        ).calls(assembler)
    ]


def _padding(assembler: Assembler, engine: Engine, image: Image, rows: Rows, channels: int) -> list[Step]:
    across, lanes, width = engine.layer.shape.across, target.current().lanes, engine.padded_width
    top, right = rows.real.start - rows.padded.start, across.before + across.source
    bottom = top + rows.real.size
    margins = [
        (0, top, 0, width),
        (bottom, rows.padded.size - bottom, 0, width),
        (top, rows.real.size, 0, across.before),
        (top, rows.real.size, right, width - right),
    ]
    planes, depth = (-(-channels // lanes), lanes) if engine.is_channelwise else (1, channels)
    calls: list[Step] = []
    for y, height, x, length in margins:
        if not same(height * length, 0):
            view = _view(image.moved(y, x))
            view = view._replace(strides=(image.block, image.row, image.pixel, view.storage.size))
            calls += filling(assembler, (planes, height, length, depth), view, image.format.zero).calls(
                assembler
            )
    return calls
