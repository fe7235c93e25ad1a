"""Which bytes an argument covers, so that an execution cannot overwrite its own inputs or results."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from nnsched.core.errors import BadDataError


class Footprint(NamedTuple):
    file: Hashable
    """None for plain addresses. Two memories may map one file, at addresses that are far apart."""
    start: int
    length: int

    def overlaps(self, other: "Footprint") -> bool:
        meets = self.start < other.start + other.length and other.start < self.start + self.length
        return meets and self.file == other.file


def require_apart(inputs: Mapping[int, Footprint], outputs: Mapping[int, Footprint]) -> None:
    for index, output in outputs.items():
        for side, others in (("input", inputs), ("output", outputs)):
            for at, other in others.items():
                if other is not output and output.overlaps(other):
                    raise BadDataError(f"output {index} overlaps {side} {at}; give it memory of its own")
