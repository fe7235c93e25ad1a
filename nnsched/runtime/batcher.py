"""Decides which runs go to the devices together. Only those that have to wait anyway do."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

from nnsched.core.backlog import Backlog
from nnsched.core.errors import CancelledError
from nnsched.core.fence import Fence
from nnsched.core.policy import Priority
from nnsched.graph.types import Extents
from nnsched.runtime.frame import Frame
from nnsched.runtime.merging import Merger
from nnsched.runtime.run import Run

RowShapes = tuple[Extents, ...]
"""The inputs' shapes without their first axis. Runs merge only if these agree."""

_WARM_SHAPES = 128
"""Beyond these only full batches may be new, lest devices drop what they have made for lone runs."""


@dataclass(eq=False, slots=True)
class _Flight:
    """One run as it is, or several on a carrier. It is over when all of them are."""

    lane: "_Lane"
    aboard: int
    rows: int
    carrier: Run | None = None


@dataclass(eq=False, slots=True)
class _Rider:
    frame: Frame
    rows: int
    shapes: RowShapes
    place: "_Lane | _Flight | None" = None


@dataclass(eq=False, slots=True)
class _Lane:
    """Runs merge only within a priority, so that an urgent one never waits for the rows of others."""

    priority: Priority
    room: int
    """For more flights."""
    backlog: Backlog[_Rider] = field(default_factory=Backlog)
    alike: dict[RowShapes, OrderedDict[_Rider, None]] = field(default_factory=dict)

    def add(self, rider: _Rider) -> None:
        rider.place = self
        self.backlog.add(rider, self.priority, rider.frame.run.deadline)
        self.alike.setdefault(rider.shapes, OrderedDict())[rider] = None

    def remove(self, rider: _Rider) -> None:
        self.backlog.discard(rider)
        del self.alike[rider.shapes][rider]
        if not self.alike[rider.shapes]:
            del self.alike[rider.shapes]


class Batcher:
    """Lets one more flight go than the plan has steps, which keeps the devices busy. Later runs wait."""

    def __init__(self, merger: Merger, limit: int) -> None:
        self.merger, self._limit = merger, limit
        self.sizes = sorted({limit, *(1 << power for power in range(limit.bit_length()))})
        """A device specialises a step for each size that it meets, so flights keep to a few."""
        self._lock = threading.Lock()
        self._lanes = {priority: _Lane(priority, len(merger.plan.steps) + 1) for priority in Priority}
        self._warm: dict[tuple[int, RowShapes], None] = {}
        self._cold: _Flight | None = None
        """The one merged flight whose shapes are new. It may take long, so it takes no room."""

    def mark_warm(self, rows: int, shapes: RowShapes) -> None:
        self._warm[rows, shapes] = None
        if len(self._warm) > _WARM_SHAPES:
            del self._warm[next(iter(self._warm))]

    def offer(self, frame: Frame) -> None:
        """Stands in for `Executor.walk`."""
        run = frame.run
        if frame.gate:
            run.then(frame.gate, partial(self.offer, frame._replace(gate=())), frame.done)
            return
        shapes = [() if slot.array is None else slot.array.shape for slot in frame.inputs]
        rows = {shape[0] if shape else 0 for shape in shapes}
        if len(rows) > 1 or 0 in rows or any(slot.buffer for slot in frame.outputs):
            self.merger.executor.walk(frame)
            return
        rider = _Rider(frame, rows.pop(), tuple([shape[1:] for shape in shapes]))
        run.on_promotion = partial(self._promote, rider)
        run.fence.add_callback(partial(self._leave, rider))
        with self._lock:
            (lane := self._lanes[run.priority]).add(rider)
        self._advance(lane)

    def _advance(self, lane: _Lane) -> None:
        while lane.room:
            with self._lock:
                if not (lane.room and lane.backlog):
                    return
                flight, frames = self._board(lane, now := time.monotonic())
            for frame in frames:
                if frame.run.deadline is not None and frame.run.deadline <= now:
                    frame.run.expire()  # Its alarm may be late.
            if flight.carrier:
                self.merger.carry(flight.carrier, frames)
            else:
                self.merger.alone(frames[0])

    def _board(self, lane: _Lane, now: float) -> tuple[_Flight, list[Frame]]:
        lane.remove(first := lane.backlog.pop(now))
        riders = self._party(first, lane)
        flight = first.place = _Flight(lane, len(riders), sum(rider.rows for rider in riders))
        for rider in riders[1:]:
            lane.remove(rider)
            rider.place = flight
        if len(riders) > 1:
            deadlines = [each for rider in riders if (each := rider.frame.run.deadline) is not None]
            last = max(deadlines) if len(deadlines) == len(riders) else None
            flight.carrier = self.merger.carrier(lane.priority, last)
        if flight.carrier and (flight.rows, first.shapes) not in self._warm:
            self._cold = flight
        else:
            lane.room -= 1
        return flight, [rider.frame for rider in riders]

    def _party(self, first: _Rider, lane: _Lane) -> list[_Rider]:
        """The most runs whose rows add up to a size that is warm or usual; failing that, all that fit."""
        riders, rows, best = [first], first.rows, 0
        may_be_new = self._cold is None and len(self._warm) < _WARM_SHAPES
        usual = self.sizes if may_be_new else () if self._cold else (self._limit,)
        for rider in lane.alike.get(first.shapes, ()):
            if (rows := rows + rider.rows) > self._limit:
                break
            riders.append(rider)
            if rows in usual or (rows, first.shapes) in self._warm:
                best = len(riders)
        return riders[: best or (None if may_be_new else 1)]

    def _leave(self, rider: _Rider, _: Fence) -> None:
        with self._lock:
            place, rider.place, rider.frame.run.on_promotion = rider.place, None, None
            if isinstance(place, _Lane):
                place.remove(rider)
            if not isinstance(place, _Flight):
                return
            place.aboard -= 1
            if place.aboard:
                return
            if place is self._cold:
                self._cold = None
                if rider.frame.run.error is None:
                    self.mark_warm(place.rows, rider.shapes)
            else:
                place.lane.room += 1
        if place.carrier and not place.carrier.fence.done():
            place.carrier.abort(CancelledError("all of the runs in the batch were stopped"))
        self._advance(place.lane)

    def _promote(self, rider: _Rider) -> None:
        with self._lock:
            place, lane = rider.place, self._lanes[rider.frame.run.priority]
            if isinstance(place, _Lane):
                place.remove(rider)
                lane.add(rider)
        if isinstance(place, _Flight) and place.carrier:
            place.carrier.promote(lane.priority)
        self._advance(lane)
