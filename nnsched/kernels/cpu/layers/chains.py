"""Decides which layers run together, and how their work is cut into tasks.

A task takes one band of rows through all the layers of a chain, so that what lies between them never
leaves the core's cache. The price is that rows which neighbouring bands share are computed twice.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nnsched.kernels.cpu.assembler import HANDOVER_CYCLES, TASK_CYCLES
from nnsched.kernels.cpu.layers.depthwise import DepthwiseEngine, is_depthwise
from nnsched.kernels.cpu.layers.engine import Engine
from nnsched.kernels.cpu.layers.hybrid import HybridEngine
from nnsched.kernels.cpu.layers.matrix import MatrixEngine
from nnsched.kernels.cpu.layers.winograd import WinogradEngine, suits_winograd
from nnsched.kernels.lowering.constants import Constants
from nnsched.kernels.lowering.layer import Layer, reach
from nnsched.kernels.simd import target
from nnsched.memory.preference import round_up

_LONGEST = 4
_NEAR_BYTE, _FAR_BYTE = 0.02, 0.15
"""Cycles to move a byte that is in the core's own cache, and one that is not."""
_IMPORT_VECTOR = 4
_LAYER_CYCLES = 400


class Chain(NamedTuple):
    engines: Sequence[Engine]
    band_rows: int
    slices: Sequence[range]
    """Of the output's channels. If there are several, only the first layer mixes channels."""
    cycles: float
    """Until the last thread is done."""
    work: float


class Rows(NamedTuple):
    """The rows of a layer's source that a band needs: with the padding, and without."""

    padded: range
    real: range


def source_rows(engines: Sequence[Engine], band: range) -> list[Rows]:
    needs = []
    for engine in reversed(engines):
        down = engine.layer.shape.down
        first = band.start * down.stride - down.before
        padded = range(first, first + reach(down, len(band)) if band else first)
        start = min(max(first, 0), padded.stop)
        band = range(start, max(start, min(padded.stop, down.source)))
        needs.append(Rows(padded, band))
    return needs[::-1]


def reads_in_place(engine: Engine) -> bool:
    sweeps = engine.layer.shape.down, engine.layer.shape.across
    unpadded = all(not sweep.before and reach(sweep, sweep.target) <= sweep.source for sweep in sweeps)
    return unpadded and engine.may_read_in_place


def _engine(layer: Layer, constants: Constants) -> Engine:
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


class Planner:
    """Remembers its answers, since a network repeats its blocks."""

    def __init__(self, constants: Constants, threads: int) -> None:
        self._constants, self._threads = constants, threads
        self._known: dict[Hashable, Chain] = {}

    def chains(self, layers: Sequence[Layer]) -> list[Chain]:
        """The quickest way to cut a string of layers into chains."""
        engines = [_engine(layer, self._constants) for layer in layers]
        flat = list(map(self._flattened, engines))
        best: list[tuple[float, Chain | None]] = [(0, None)]
        for stop in range(1, len(layers) + 1):
            options = []
            for start in reversed(range(max(0, stop - _LONGEST), stop)):
                if start < stop - 1 and layers[start].shape.groups > 1 and not engines[start].is_channelwise:
                    break  # Its groups do not start on whole vectors.
                flattened = [engine for engine in flat[start:stop] if engine]
                chain = self._quickest(flattened if len(flattened) == stop - start else engines[start:stop])
                options.append((best[start][0] + chain.cycles, chain))
            best.append(min(options, key=lambda option: option[0]))
        chosen: list[Chain] = []
        while last := best[-1][1]:
            chosen.append(last)
            del best[-len(last.engines) :]
        return chosen[::-1]

    def _flattened(self, engine: Engine) -> Engine | None:
        if not engine.layer.is_pointwise:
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
    height, whole = shape.down.target, _task(engines, range(shape.down.target), channels)
    fewest = math.ceil(whole.cycles / TASK_CYCLES)
    counts = {fewest, round_up(fewest, threads)}
    sliceable = all(engine.is_channelwise for engine in engines[1:])
    seen = set()
    for count, sliced in itertools.product(sorted(counts), (False, True)[: 1 + sliceable]):
        slices = _slices(engines[0].cuts, count) if sliced else [range(channels)]
        widest = max(map(len, slices))
        crowding = 2 * _task(engines, range(height), widest).footprint / target.private_cache_bytes()
        bands = math.ceil(max(count / len(slices) / shape.batch, fewest / len(slices), crowding))
        if count > 1:
            bands = round_up(bands, threads // math.gcd(threads, len(slices) * shape.batch))
        rows = min(height, round_up(math.ceil(height / bands), engines[-1].row_step))
        if (rows, len(slices)) not in seen:
            seen.add((rows, len(slices)))
            typical = range(rows, 2 * rows) if 2 * rows < height else range(rows)
            yield _priced(engines, rows, slices, _task(engines, typical, widest), threads)


def _slices(cuts: Sequence[int], count: int) -> list[range]:
    edges = sorted({cuts[round((len(cuts) - 1) * at / count)] for at in range(count + 1)})
    return list(map(range, edges, edges[1:]))


class _Task(NamedTuple):
    cycles: float
    footprint: int
    """The bytes that must stay in cache."""


def _task(engines: Sequence[Engine], band: range, channels: int) -> _Task:
    needs, sliced = source_rows(engines, band), channels < engines[-1].layer.outputs
    cycles, sizes, spare = 0.0, [], 0
    for engine, rows, made in zip(engines, needs, [*(each.real for each in needs[1:]), band], strict=True):
        layer = engine.layer
        inputs = channels if sliced and engine.is_channelwise else layer.inputs
        sizes.append(engine.source_image(0, len(rows.padded), inputs)[1])
        spare = max(spare, engine.spare_bytes(len(made)))
        cycles += _LAYER_CYCLES + engine.cycles(len(made), channels if sliced else layer.outputs)
        if engine is engines[0] and not reads_in_place(engine):
            cycles += (
                _IMPORT_VECTOR * len(rows.real) * layer.shape.across.source * inputs / target.current().lanes
            )
    return _Task(cycles, max(sizes[::2]) + max(sizes[1::2], default=0) + spare)


def _priced(
    engines: Sequence[Engine], rows: int, slices: Sequence[range], task: _Task, threads: int
) -> Chain:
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
