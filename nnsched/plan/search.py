"""Cuts one order of a graph's operations into steps and gives each a device, by a beam search.

Any plan is some order, cut into runs. The search takes one operation at a time, which either joins the last
step or begins a new one. For each device it keeps the few beginnings that look best from several angles.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from typing import NamedTuple

from nnsched.core.policy import ExecutionPreference
from nnsched.graph.graph import Graph, Operation
from nnsched.plan.prices import bytes_of

_MEMORY = 16
"""Steps further back than this are taken to have ended, which keeps the search linear."""


class Bid(NamedTuple):
    """What an operation costs in one place, in seconds or in energy."""

    alone: float
    fused: float
    host: Operation | None


@dataclass(frozen=True, slots=True)
class Place:
    """A device, or the runtime's interpreter."""

    launch: float
    per_byte: float
    bids: Mapping[Operation, Bid]
    """For the operations that it takes."""
    joins: bool = True
    """Whether a step may have more than one."""
    keeps: bool = False
    """Whether what one of its steps wrote is still there for the next."""


class _Read(NamedTuple):
    """Positions are in the order, with -1 before the first."""

    size: int
    written: int
    touched: int
    """Where it was last read or written."""
    is_last: bool


class _Visit(NamedTuple):
    reads: Sequence[_Read]
    kept: Sequence[int]
    """The sizes of the results that are wanted."""


class _Step(NamedTuple):
    """The last step so far, and through it all the others. Its figures are as if it ended here."""

    place: int
    first: int
    previous: "_Step | None"
    start: float
    length: float
    ends: tuple[float, ...]
    """When each place has done all its steps."""
    held: int
    """How many of its results are still to be read."""
    waited: float
    """The sum of the times at which such results of earlier steps are there."""


def search(
    graph: Graph,
    order: Sequence[Operation],
    places: Sequence[Place],
    preference: ExecutionPreference,
    width: int,
) -> Iterator[list[tuple[int, Sequence[Operation]]]]:
    """The best two ways that it finds, each as its steps' places and operations."""
    positions = {operation: at for at, operation in enumerate(order)}
    waits = preference is ExecutionPreference.FAST_SINGLE_ANSWER  # The others do not count idle time.
    total: Callable[[Sequence[float]], float] = sum if preference is ExecutionPreference.LOW_POWER else max
    remaining = [_remaining(order, place, places) for place in places]
    beam = [_Step(-1, 0, None, 0.0, 0.0, (0.0,) * len(places), 0, 0.0)]
    for at, (operation, visit) in enumerate(zip(order, _visits(graph, order), strict=True)):
        following, left = [], [each[at + 1] for each in remaining]
        for number, place in enumerate(places):
            if (bid := place.bids.get(operation)) is None:
                continue
            options, host = [], positions[bid.host] if bid.host else -1
            for last in beam:
                if last.place == number and place.joins:
                    options.append(_grown(last, place, bid, host, visit, waits))
                if last.place != number or not place.joins or (waits and _is_seam(at, last, visit)):
                    options.append(_grown(_begun(last, number, place, at), place, bid, host, visit, waits))
            following += _promising(options, total, left, width)
        beam = following
    for last in nsmallest(2, beam, key=lambda each: (total(each.ends), sum(each.ends))):
        yield _unrolled(last, order)


def _visits(graph: Graph, order: Sequence[Operation]) -> Iterator[_Visit]:
    last_reads = {index: at for at, operation in enumerate(order) for index in operation.reads}
    last_reads |= dict.fromkeys(graph.outputs, len(order))
    written: dict[int, int] = {}
    touched: dict[int, int] = {}
    for at, operation in enumerate(order):
        reads = [index for index in dict.fromkeys(operation.reads) if graph.tensors[index].value is None]
        yield _Visit(
            [
                _Read(
                    bytes_of(type_), written.get(index, -1), touched.get(index, -1), last_reads[index] == at
                )
                for index, type_ in zip(reads, graph.types(reads), strict=True)
            ],
            [bytes_of(graph.tensors[index].type) for index in operation.outputs if index in last_reads],
        )
        written |= dict.fromkeys(operation.outputs, at)
        touched |= dict.fromkeys((*reads, *operation.outputs), at)


def _remaining(order: Sequence[Operation], place: Place, places: Sequence[Place]) -> list[float]:
    """From each position on, the cost of all the rest there. What it does not take goes elsewhere."""

    def elsewhere(operation: Operation) -> float:
        return min(each.bids[operation].fused for each in places if operation in each.bids)

    costs = (place.bids[each].fused if each in place.bids else elsewhere(each) for each in reversed(order))
    return list(itertools.accumulate(costs, initial=1e-12))[::-1]


def _is_seam(at: int, last: _Step, visit: _Visit) -> bool:
    """Two steps on one device pay only if the first hands on a result sooner, or the second has to wait."""
    used_up = sum(read.is_last and read.written >= last.first for read in visit.reads)
    return last.held > used_up or any(0 <= read.written < last.first for read in visit.reads)


def _begun(last: _Step, number: int, place: Place, at: int) -> _Step:
    waited = last.waited + last.held * (last.start + last.length)
    return _Step(number, at, last if at else None, last.ends[number], place.launch, last.ends, 0, waited)


def _grown(step: _Step, place: Place, bid: Bid, host: int, visit: _Visit, waits: bool) -> _Step:
    number, first, previous, start, length, ends, held, waited = step
    moved = sum(visit.kept)
    for size, written, touched, is_last in visit.reads:
        if written < first:
            writer = _step_at(written, previous) if written >= 0 and (waits or place.keeps) else None
            resident = place.keeps and writer and writer.place == number
            moved += size if touched < first and not resident else 0
            if waits and writer:
                ready = writer.start + writer.length
                start, waited = max(start, ready), waited - ready * is_last
        elif is_last:
            moved, held = moved - size, held - 1
    length += (bid.fused if host >= first else bid.alone) + moved * place.per_byte
    ends = (*ends[:number], start + length, *ends[number + 1 :])
    return _Step(number, first, previous, start, length, ends, held + len(visit.kept), waited)


def _step_at(position: int, step: _Step | None) -> _Step | None:
    for _ in range(_MEMORY):
        if step is None or step.first <= position:
            return step
        step = step.previous
    return None


def _promising(
    options: list[_Step], total: Callable[[Sequence[float]], float], left: Sequence[float], width: int
) -> list[_Step]:
    """The options all end on one place. `left` is what the rest of the work would cost in each."""
    if total is sum:
        return nsmallest(2 * width, options, key=lambda step: sum(step.ends))
    angles = zip(*(_angles(step, left) for step in options), strict=True)
    best = (nsmallest(width, range(len(options)), key=scores.__getitem__) for scores in angles)
    return [options[at] for at in dict.fromkeys(itertools.chain(*best))]


def _angles(step: _Step, left: Sequence[float]) -> tuple[tuple[float, float], ...]:
    """When all is done so far; this place is; awaited results are; the rest is, if idle places share it."""
    end, latest, spent = step.ends[step.place], max(step.ends), sum(step.ends)
    own_speed = 1 / left[step.place]
    idle_speed = sum(1 / rest for rest, used in zip(left, step.ends, strict=True) if not used)
    shared = (1 + end * own_speed) / (own_speed + idle_speed)
    return (
        (latest, spent),
        (end, spent),
        (step.waited + step.held * end, spent),
        (max(latest, shared), shared),
    )


def _unrolled(last: _Step | None, order: Sequence[Operation]) -> list[tuple[int, Sequence[Operation]]]:
    steps, stop = [], len(order)
    while last is not None:
        steps.append((last.place, order[last.first : stop]))
        stop, last = last.first, last.previous
    return steps[::-1]
