"""Makes calls through Ray cheaper: quick runs share one, and small tensors bypass the object store."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nnsched.core.policy import Priority
from nnsched.devices.remote.messages import RunSettings
from nnsched.graph.types import Array, Extents

_CALL_SECONDS = 0.1
"""The most work that one call carries, since its results come back together."""
_GROWTH = 1.25

Lane = tuple[int, int]
"""A step and a priority."""


class RunCall(NamedTuple):
    number: int
    settings: RunSettings
    inputs: list[Array | None]
    outputs: list[tuple[Extents, str] | None]


class CallCoalescer:
    """Gathers runs into calls, since a call costs as much as a quick run. It has no clock, lock or thread.

    Runs wait only while the driver holds more of their kind than are waiting, so it never idles for them.
    """

    def __init__(self) -> None:
        self._waiting = defaultdict[Lane, list[RunCall]](list)
        self._away = Counter[Lane]()
        self._seconds: dict[int, float] = {}

    def add(self, order: RunCall) -> Iterator[list[RunCall]]:
        """Yields the calls to make now, as the other methods do. An urgent run gets a call of its own."""
        step, priority, deadline, *_ = order.settings
        if priority == Priority.HIGH or deadline is not None:
            self._away[step, priority] += 1
            yield [order]
        else:
            self._waiting[step, priority].append(order)
            yield from self._if_due((step, priority))

    def returned(self, lane: Lane, count: int, seconds: float | None) -> Iterator[list[RunCall]]:
        """`seconds` is what one of the runs took, if the device says."""
        self._away -= Counter({lane: count})
        if seconds is not None:  # It rises slowly, since a run that had to wait says little of the next.
            self._seconds[lane[0]] = min(seconds, _GROWTH * self._seconds.get(lane[0], seconds))
        return self._if_due(lane)

    def flush(self) -> Iterator[list[RunCall]]:
        return map(self._depart, list(self._waiting))

    def forget(self, step: int) -> None:
        self._seconds.pop(step, None)

    def _if_due(self, lane: Lane) -> Iterator[list[RunCall]]:
        count, seconds = len(self._waiting.get(lane, ())), self._seconds.get(lane[0], _CALL_SECONDS)
        if count and (count >= self._away[lane] or (count + 1) * seconds > _CALL_SECONDS):
            yield self._depart(lane)

    def _depart(self, lane: Lane) -> list[RunCall]:
        self._away[lane] += len(orders := self._waiting.pop(lane))
        return orders


CHUNK_BYTES = 100_000
"""Ray stores an argument above 100 KiB, which costs twice as much as the rest of the call."""
MAX_CHUNKS = 20
"""Any more chunks would cost more than the store does."""


def to_chunks(orders: list[RunCall]) -> Sequence[object]:
    size = sum(array.nbytes for order in orders for array in order.inputs if array is not None)
    if size > MAX_CHUNKS * CHUNK_BYTES:
        return [orders]
    data = pickle.dumps(orders, pickle.HIGHEST_PROTOCOL)
    return [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]


def from_chunks(parts: Sequence[Any]) -> list[RunCall]:
    orders: list[RunCall] = pickle.loads(b"".join(parts)) if isinstance(parts[0], bytes) else parts[0]
    return orders
