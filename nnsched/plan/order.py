"""Orders in which to visit operations. They decide where one step can end and the next begin."""

import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from nnsched.devices.interface import Device
from nnsched.graph.graph import Graph, Operation

Group = tuple[Device | None, tuple[Operation, ...]]
"""The operations of one step, or without a device one IF or WHILE for the interpreter."""


class _Readiness:
    """Tells which operations have all their inputs, ties in the order given."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        written = {index for operation in operations for index in operation.outputs}
        self._readers: defaultdict[int, list[Operation]] = defaultdict(list)
        self._missing = dict.fromkeys(operations, 0)
        for operation in operations:
            for index in operation.reads:
                if index in written:
                    self._readers[index].append(operation)
                    self._missing[operation] += 1
        self.at_start = [operation for operation in operations if not self._missing[operation]]

    def unblocked_by(self, done: Operation) -> Iterator[Operation]:
        for index in done.outputs:
            for reader in self._readers[index]:
                self._missing[reader] -= 1
                if not self._missing[reader]:
                    yield reader


def run_order(graph: Graph) -> list[Operation]:
    """Ready operations go on a stack in the order in which the model added them; the newest runs first."""
    readiness = _Readiness(sorted(graph.operations, key=lambda operation: operation.origin.index))
    stack, order = readiness.at_start, []
    while stack:
        order.append(stack.pop())
        stack.extend(readiness.unblocked_by(order[-1]))
    return order


def group(graph: Graph, homes: Mapping[Operation, Device | None], devices: Sequence[Device]) -> list[Group]:
    """Drains one queue of ready operations at a time: the interpreter's, then the last device's first."""
    queues: dict[Device | None, deque[Operation]] = {home: deque() for home in (None, *reversed(devices))}
    readiness = _Readiness(run_order(graph))
    for operation in readiness.at_start:
        queues[homes[operation]].append(operation)
    groups: list[Group] = []
    while waiting := [home for home, queue in queues.items() if queue]:
        home, taken = waiting[0], []
        while queues[home]:
            taken.append(queues[home].popleft())
            for operation in readiness.unblocked_by(taken[-1]):
                queues[homes[operation]].append(operation)
        groups += [(home, tuple(taken))] if home else [(None, (operation,)) for operation in taken]
    return groups


def varied_orders(graph: Graph, attempts: int) -> list[tuple[Operation, ...]]:
    """The model's own order and up to so many in all, the same each time. Most keep each branch together."""
    rng, orders = random.Random(0), [graph.operations]
    for attempt in range(1, attempts):
        readiness, order = _Readiness(graph.operations), []
        ready, choice = rng.sample(readiness.at_start, len(readiness.at_start)), False
        while ready:
            choice |= len(ready) > 1
            order.append(ready.pop(-1 if attempt % 3 else rng.randrange(len(ready))))
            unblocked = list(readiness.unblocked_by(order[-1]))
            ready += rng.sample(unblocked, len(unblocked))
        if not choice:
            break
        orders.append(tuple(order))
    return list(dict.fromkeys(orders))
