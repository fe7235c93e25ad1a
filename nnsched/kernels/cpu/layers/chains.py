"""Decides which layers run together, and how their work is cut into tasks.

A task takes one band of rows through all the layers of a chain, so that what lies between them never
leaves the core's cache. The price is that rows which neighbouring bands share are computed twice.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nnsched.graph.sizes import clamped, divide_up, is_fixed, larger, less, same, smaller, surely
from nnsched.kernels.cpu.assembler import HANDOVER_CYCLES, TASK_CYCLES, Assembler
from nnsched.kernels.cpu.layers.blockwise import BlockwiseEngine
from nnsched.kernels.cpu.layers.depthwise import DepthwiseEngine, is_depthwise
from nnsched.kernels.cpu.layers.engine import Engine
from nnsched.kernels.cpu.layers.hybrid import HybridEngine
from nnsched.kernels.cpu.layers.matrix import MatrixEngine
from nnsched.kernels.cpu.layers.winograd import WinogradEngine, suits_winograd
from nnsched.kernels.cpu.tasks import Span
from nnsched.kernels.lowering.constants import Constants
from nnsched.kernels.lowering.layer import Layer, reach
from nnsched.kernels.simd import target
from nnsched.memory.preference import round_up

_LONGEST = 4
_NEAR_BYTE, _FAR_BYTE = 0.02, 0.15
"""Cycles to move a byte that is in the core's own cache, and one that is not."""
_IMPORT_VECTOR = 4
_LAYER_CYCLES = 400
_LONG_ROW = 256
_FEWEST_OVERLAPPING_ROWS = 8


class Chain(NamedTuple):
    engines: Sequence[Engine]
    band_rows: int
    slices: Sequence[Span]
    """Of the output's channels. If there are several, only the first layer mixes channels."""
    cycles: float
    """Until the last thread is done."""
    work: float
    example: Sequence[Engine] = ()
    """If the shape is open: the engines for its hints, which is what the figures above are for."""


class Rows(NamedTuple):
    """The rows of a layer's source that a band needs: with the padding, and without."""

    padded: Span
    real: Span


def source_rows(engines: Sequence[Engine], band: Span) -> list[Rows]:
    needs = []
    for engine in reversed(engines):
        down = engine.layer.shape.down
        first = band.start * down.stride - down.before
        if engine.layer.is_pointwise:
            needs.append(Rows(band, band))
            continue
        padded = Span(first, first + reach(down, band.size) * (less(0, band.size) if needs else 1))
        start = smaller(larger(first, 0), padded.stop)
        band = Span(start, larger(start, smaller(padded.stop, down.source)))
        needs.append(Rows(padded, band))
    return needs[::-1]


def reads_in_place(engine: Engine) -> bool:
    sweeps = engine.layer.shape.down, engine.layer.shape.across
    unpadded = all(
        same(sweep.before, 0) and surely(less(reach(sweep, sweep.target), sweep.source + 1))
        for sweep in sweeps
    )
    return unpadded and engine.may_read_in_place


def _engine(layer: Layer, constants: Constants) -> Engine:
    """For a layer of fixed shape."""
    if layer.weights.blockwise:
        return BlockwiseEngine(layer)
    if layer.rounding:
        return HybridEngine(layer)
    if is_depthwise(layer):
        return DepthwiseEngine(layer)
    if not suits_winograd(layer):
        return MatrixEngine(layer)

    def price(engine: Engine) -> tuple[bool, float]:
        """The form in which the weights are packed already comes first."""
        cycles = engine.cycles(layer.shape.down.target, layer.outputs) + _FAR_BYTE * engine.weight_bytes
        return not constants.has(engine.packing_key, layer.weights.origins), cycles

    return min(MatrixEngine(layer), WinogradEngine(layer), key=price)


def _along_rows(layer: Layer) -> Layer:
    """Bands are made of rows, so a long signal in one row is better seen as a column."""
    width = layer.shape.across.target
    return layer if is_depthwise(layer) or (is_fixed(width) and width < _LONG_ROW) else layer.turned()


def _may_lead(first: Layer, engines: Sequence[Engine]) -> bool:
    """Whether the engines can be a chain, if all but the first can."""
    made, taken = engines[0].layer.shape, engines[1].layer.shape
    if (made.down.target, made.across.target) != (taken.down.source, taken.across.source):
        return False  # One of them was turned.
    if first.shape.groups > 1 and not engines[0].is_channelwise:
        return False  # Its groups do not start on whole vectors.
    # With an open shape a chain is never sliced, so each of its tasks reads all its weights.
    return (
        first.has_fixed_shape
        or 2 * sum(each.weight_bytes for each in engines) <= target.private_cache_bytes()
    )


def _for_real_shapes(chain: Chain, layers: Sequence[Layer]) -> Chain:
    """A chain that was planned for the layers' examples, with the layers themselves."""
    layers = layers[: len(chain.engines)]
    if all(layer.has_fixed_shape for layer in layers):
        return chain
    if all(layer.is_pointwise for layer in layers):
        layers = [layer.flattened() for layer in layers]
    engines = [type(engine)(layer) for engine, layer in zip(chain.engines, layers, strict=True)]
    return chain._replace(engines=engines, example=chain.engines)


class Planner:
    """Remembers its answers, since a network repeats its blocks. Open shapes are planned by their hints."""

    def __init__(self, constants: Constants, threads: int) -> None:
        self._constants, self._threads = constants, threads
        self._known: dict[Hashable, Chain] = {}

    def chains(self, layers: Sequence[Layer]) -> list[Chain]:
        """The quickest way to cut a string of layers into chains."""
        layers = list(map(_along_rows, layers))
        engines = [_engine(layer.example(), self._constants) for layer in layers]
        flat = [self._flattened(*pair) for pair in zip(engines, layers, strict=True)]
        best: list[tuple[float, Chain | None]] = [(0, None)]
        for stop in range(1, len(layers) + 1):
            options = []
            for start in reversed(range(max(0, stop - _LONGEST), stop)):
                if start < stop - 1 and not _may_lead(layers[start], engines[start:stop]):
                    break
                flattened = [engine for engine in flat[start:stop] if engine]
                chain = self._quickest(flattened if len(flattened) == stop - start else engines[start:stop])
                options.append((best[start][0] + chain.cycles, chain))
            best.append(min(options, key=lambda option: option[0]))
        chosen: list[Chain] = []
        while last := best[-1][1]:
            del best[-len(last.engines) :]
            chosen.append(_for_real_shapes(last, layers[len(best) - 1 :]))
        return chosen[::-1]

    def _flattened(self, engine: Engine, real: Layer) -> Engine | None:
        if not real.is_pointwise:
            return None
        shape = engine.layer.shape
        return engine if shape.batch == shape.across.target == 1 else type(engine)(engine.layer.flattened())

    def _quickest(self, engines: Sequence[Engine]) -> Chain:
        key = tuple(engine.likeness for engine in engines)
        if key not in self._known:
            self._known[key] = min(_schedules(engines, self._threads), key=lambda chain: chain.cycles)
        return self._known[key]._replace(engines=engines)


def _schedules(engines: Sequence[Engine], threads: int) -> Iterator[Chain]:
    """Some promising ways to cut a chain's output into bands of rows and slices of channels."""
    shape, channels = engines[-1].layer.shape, engines[-1].layer.outputs
    height, whole = shape.down.target, _task(engines, Span(0, shape.down.target), channels)
    fewest = math.ceil(whole.cycles / TASK_CYCLES)
    counts = {fewest, round_up(fewest, threads)}
    sliceable = all(engine.is_channelwise for engine in engines[1:])
    seen = set()
    for count, sliced in itertools.product(sorted(counts), (False, True)[: 1 + sliceable]):
        slices = _slices(engines[0].cuts, count) if sliced else [Span(0, channels)]
        widest = max(each.size for each in slices)
        crowding = 2 * _task(engines, Span(0, height), widest).footprint / target.private_cache_bytes()
        bands = math.ceil(max(count / len(slices) / shape.batch, fewest / len(slices), crowding))
        if count > 1:
            bands = round_up(bands, threads // math.gcd(threads, len(slices) * shape.batch))
        rows = min(height, round_up(math.ceil(height / bands), engines[-1].row_step))
        if (rows, len(slices)) not in seen:
            seen.add((rows, len(slices)))
            typical = Span(rows, 2 * rows) if 2 * rows < height else Span(0, rows)
            yield _priced(engines, rows, slices, _task(engines, typical, widest), threads)


def _slices(cuts: Sequence[int], count: int) -> list[Span]:
    edges = sorted({cuts[round((len(cuts) - 1) * at / count)] for at in range(count + 1)})
    return list(map(Span, edges, edges[1:]))


class _Task(NamedTuple):
    cycles: float
    footprint: int
    """The bytes that must stay in cache."""


def _task(engines: Sequence[Engine], band: Span, channels: int) -> _Task:
    needs, sliced = source_rows(engines, band), channels < engines[-1].layer.outputs
    cycles, sizes, spare = 0.0, [], 0
    for engine, rows, made in zip(engines, needs, [*(each.real for each in needs[1:]), band], strict=True):
        layer = engine.layer
        inputs = channels if sliced and engine.is_channelwise else layer.inputs
        sizes.append(engine.source_image(0, rows.padded.size, inputs)[1])
        spare = max(spare, engine.spare_bytes(made.size))
        cycles += _LAYER_CYCLES + engine.cycles(made.size, channels if sliced else layer.outputs)
        if engine is engines[0] and not reads_in_place(engine):
            cycles += (
                _IMPORT_VECTOR * rows.real.size * layer.shape.across.source * inputs / target.current().lanes
            )
    return _Task(cycles, max(sizes[::2]) + max(sizes[1::2], default=0) + spare)


def _priced(engines: Sequence[Engine], rows: int, slices: Sequence[Span], task: _Task, threads: int) -> Chain:
    first, last, cache = engines[0].layer, engines[-1].layer, target.private_cache_bytes()
    tasks = last.shape.batch * math.ceil(last.shape.down.target / rows) * len(slices)
    rounds, weights = math.ceil(tasks / threads), sum(engine.weight_bytes for engine in engines) / len(slices)
    # Weights are fetched ahead of their use, which hides some of the wait.
    fetching = (
        weights * _FAR_BYTE / 2 * (rounds if len(slices) > 1 or weights + task.footprint > 0.8 * cache else 1)
    )
    edges = (first.source_type.nbytes + last.target_type.nbytes) / min(tasks, threads)
    moving = edges * (_FAR_BYTE if edges > cache / 2 else _NEAR_BYTE)
    if tasks > 1 and threads > 1:
        moving += HANDOVER_CYCLES + 2 * _NEAR_BYTE * edges
    spilling = rounds * task.footprint * _FAR_BYTE * (task.footprint > 0.8 * cache)
    return Chain(
        engines,
        rows,
        slices,
        rounds * task.cycles + fetching + moving + spilling,
        tasks * task.cycles + weights * _FAR_BYTE,
    )


class Cuts(NamedTuple):
    """How a run cuts a chain of open shape. The last slice also has any odd panel."""

    band_rows: int
    slices: int
    slice_channels: int
    work: int


def open_cuts(chain: Chain, assembler: Assembler) -> Cuts:
    """A rule in place of the search above, since a run must work it out.

    Bands are low enough to stay in cache. Beyond that, tasks split the rows if the weights fit in cache as
    well, and otherwise the channels, so that each reads only its share of the weights.
    """
    first, last, cache = chain.engines[0], chain.engines[-1], target.private_cache_bytes()
    shape, hinted = last.layer.shape, chain.example[-1].layer.shape
    height, width = shape.down.target, shape.across.target
    sample_rows = max(hinted.down.target, _FEWEST_OVERLAPPING_ROWS * last.row_step)
    sample = _task(chain.example, Span(0, hinted.down.target), last.layer.outputs)
    if len(chain.engines) == 1:  # A single row costs more than its share, and would mislead.
        sample = sample._replace(cycles=chain.example[0].cycles(sample_rows, last.layer.outputs))
    pixel_cycles = math.ceil(
        sample.cycles
        / (sample_rows if len(chain.engines) == 1 else hinted.down.target)
        / hinted.across.target
    )
    pixel_bytes = math.ceil(
        (sample.footprint - max(each.spare_bytes(0) for each in chain.example))
        / hinted.down.target
        / hinted.across.target
    )
    weights = sum(engine.weight_bytes for engine in chain.engines)
    work = shape.batch * height * width * pixel_cycles + math.ceil(weights * _FAR_BYTE)
    tasks, batch = assembler.task_count(work), larger(shape.batch, 1)

    unit = first.cuts[1]
    units = sum(b - a == unit for a, b in itertools.pairwise(first.cuts)) if len(chain.engines) == 1 else 1
    bands = larger(divide_up(2 * height * width * max(pixel_bytes, 1), cache), 1)
    if units == 1 or 2 * weights <= cache:
        bands = larger(bands, divide_up(tasks, batch))
    overlaps = any(engine.layer.shape.down.taps > 1 for engine in chain.engines[1:])
    least = min(chain.band_rows, _FEWEST_OVERLAPPING_ROWS) if overlaps else 1
    rows = round_up(larger(divide_up(height, bands), least), last.row_step)
    wanted = divide_up(tasks, batch * larger(divide_up(height, rows), 1))
    each = divide_up(units, clamped(wanted, 1, units))
    return Cuts(rows, divide_up(units, each), each * unit, work)
