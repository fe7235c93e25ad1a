"""Gets a run's outputs into the memory that its caller gave: in place, or else by a copy at the end."""

from collections.abc import Mapping, Sequence
from typing import Any

from nnsched.core.errors import InsufficientSizeError
from nnsched.devices.interface import Slot
from nnsched.graph.types import Shape, are_compatible, is_known
from nnsched.runtime.destinations import Destination, InMemory, check_shapes
from nnsched.runtime.execution import arrays_of


class Delivery:
    """For one run."""

    def __init__(
        self, destinations: Mapping[int, Destination], outputs: Sequence[Slot], names: Sequence[str]
    ) -> None:
        self._destinations, self._outputs, self._names = destinations, outputs, names
        self.memories = {at: each for at, each in destinations.items() if isinstance(each, InMemory)}
        self.results: dict[int, Any] = {at: each.given for at, each in self.memories.items()}
        """What the caller gets for the outputs that no device wrote to an array of the caller's."""
        self.to_copy = set(destinations)
        self._rooms: dict[int, Slot] = {}

    def aim(self, shapes: Sequence[Shape]) -> None:
        """Has devices write in place where the shape is known, fits and is aligned."""
        check_shapes(self._destinations, shapes)
        for at in list(self.to_copy):
            destination = self._destinations[at]
            room = destination.room(shape) if is_known(shape := shapes[at]) else None
            if room is not None and (room.array is None or room.array.flags.aligned):
                slot, self._rooms[at] = self._outputs[at], room
                slot.array, slot.padding, slot.buffer = room.array, room.padding, room.buffer
                self.to_copy.remove(at)

    def copy(self) -> None:
        """Delivers all of the rest that fits, and raises if that is not all."""
        results, short = arrays_of(self._outputs), []
        for at in sorted(self.to_copy):
            destination, shape = self._destinations[at], results[at].shape
            if not are_compatible(destination.shape, shape) or (room := destination.room(shape)) is None:
                short.append(at)
                continue
            room.fill(results[at])
            self._rooms[at] = room
            self.results.setdefault(at, room.array)
        if short:
            raise self._too_small(short)

    def _too_small(self, short: Sequence[int]) -> InsufficientSizeError:
        shapes = tuple(slot.shape or () for slot in self._outputs[: len(self._names)])
        faults = (f"{self._names[at]!r} of shape {list(shapes[at])} does not fit its out" for at in short)
        error = InsufficientSizeError(f"the result {', and '.join(faults)}")
        error.shapes, error.sufficient = shapes, tuple(at not in short for at in range(len(shapes)))
        return error

    def conclude(self, succeeded: bool) -> None:
        for at, destination in self.memories.items():
            if succeeded:
                destination.memory._slot = self._rooms[at]
            destination.memory._initialized = succeeded
