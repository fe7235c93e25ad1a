"""What a run carries only if it is timed, bound, part of a burst, or given memory to write to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Token:
    """Stands for a burst or a binding before devices."""

    __slots__ = ("__weakref__",)


@dataclass(slots=True)
class Extras:
    burst: Token | None = None
    binding: Token | None = None
    timed: bool = False
    results: Mapping[int, Any] = field(default_factory=dict)
    """By position, what the result has in place of the array that a device wrote."""
    conclude: Callable[[bool], object] | None = None
    """Told whether the run succeeded, before anybody else can know."""
