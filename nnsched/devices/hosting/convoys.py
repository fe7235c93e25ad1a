"""Gathers quick runs into one call, where a call costs as much as a run. It has no clock, lock or thread."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from nnsched.core.policy import Priority
from nnsched.devices.hosting.messages import Terms
from nnsched.graph.types import Array, Extents

_CONVOY_SECONDS = 0.1
"""The most work in one, since its results come back together."""
_GROWTH = 1.25

Lane = tuple[int, int]
"""A step and a priority."""


class Order(NamedTuple):
    number: int
    terms: Terms
    inputs: list[Array | None]
    outputs: list[tuple[Extents, str] | None]


class Convoys:
    """Runs wait only while the driver has more of their kind than that, so it does not go idle for them."""

    def __init__(self) -> None:
        self._waiting = defaultdict[Lane, list[Order]](list)
        self._away = Counter[Lane]()
        self._seconds: dict[int, float] = {}

    def add(self, order: Order) -> Iterator[list[Order]]:
        """Gives what should leave now, as do the other methods. An urgent run travels alone."""
        step, priority, deadline, *_ = order.terms
        if priority == Priority.HIGH or deadline is not None:
            self._away[step, priority] += 1
            yield [order]
        else:
            self._waiting[step, priority].append(order)
            yield from self._if_due((step, priority))

    def returned(self, lane: Lane, count: int, seconds: float | None) -> Iterator[list[Order]]:
        """`seconds` is what one of the runs took, if the device says."""
        self._away -= Counter({lane: count})
        if seconds is not None:  # It rises slowly, since a run that had to wait says little of the next.
            self._seconds[lane[0]] = min(seconds, _GROWTH * self._seconds.get(lane[0], seconds))
        return self._if_due(lane)

    def flush(self) -> Iterator[list[Order]]:
        return map(self._depart, list(self._waiting))

    def forget(self, step: int) -> None:
        self._seconds.pop(step, None)

    def _if_due(self, lane: Lane) -> Iterator[list[Order]]:
        count, seconds = len(self._waiting.get(lane, ())), self._seconds.get(lane[0], _CONVOY_SECONDS)
        if count and (count >= self._away[lane] or (count + 1) * seconds > _CONVOY_SECONDS):
            yield self._depart(lane)

    def _depart(self, lane: Lane) -> list[Order]:
        self._away[lane] += len(orders := self._waiting.pop(lane))
        return orders
