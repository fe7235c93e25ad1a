"""The order in which waiting work is served. It has no clock, lock or thread of its own."""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from nnsched.core.policy import Priority

T = TypeVar("T", bound=Hashable)

PATIENCE_SECONDS = 0.2
PATIENCE_TURNS = 8
"""An item is overdue once it has been passed over for both of these, so urgent work keeps most turns."""


class _Lane(Generic[T]):
    """The work of one priority. Tickets rise with arrival."""

    def __init__(self) -> None:
        self.items: OrderedDict[int, T] = OrderedDict()
        self.by_deadline: list[tuple[float, int]] = []
        self.passes, self.passed_since = 0, 0.0

    def oldest(self) -> int:
        return next(iter(self.items))

    def most_urgent(self) -> int:
        while self.by_deadline[0][1] not in self.items:
            heapq.heappop(self.by_deadline)
        return self.by_deadline[0][1]

    def remove(self, ticket: int) -> None:
        if ticket == self.oldest():
            self.passes = 0
        del self.items[ticket]
        if len(self.by_deadline) > 2 * len(self.items):
            self.by_deadline = sorted(entry for entry in self.by_deadline if entry[1] in self.items)


class PriorityQueue(Generic[T]):
    """Gives items by priority, then deadline, then arrival.

    So that nothing starves, the oldest item of a priority goes first once it is overdue.
    """

    def __init__(self) -> None:
        self._lanes = {priority: _Lane[T]() for priority in sorted(Priority, reverse=True)}
        self._places: dict[T, tuple[_Lane[T], int]] = {}
        self._tickets = itertools.count()

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[T]:
        return iter(self._places)

    def add(self, item: T, priority: Priority, deadline: float | None) -> None:
        """An item that is already here moves."""
        self.discard(item)
        lane, ticket = self._places[item] = self._lanes[priority], next(self._tickets)
        lane.items[ticket] = item
        heapq.heappush(lane.by_deadline, (math.inf if deadline is None else deadline, ticket))

    def discard(self, item: T) -> bool:
        """Says whether it was here."""
        if place := self._places.pop(item, None):
            place[0].remove(place[1])
        return place is not None

    def pop(self, now: float) -> T:
        """The queue must not be empty."""
        lanes = [lane for lane in self._lanes.values() if lane.items]
        for lane in lanes:
            if lane.passes >= PATIENCE_TURNS and now - lane.passed_since >= PATIENCE_SECONDS:
                ticket = lane.oldest()
                break
        else:
            lane, ticket = lanes[0], lanes[0].most_urgent()
        for other in lanes:
            other.passed_since = other.passed_since if other.passes else now
            other.passes += 1
        self.discard(item := lane.items[ticket])
        return item
