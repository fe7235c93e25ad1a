"""How a device would like a tensor to lie in memory, and how several such wishes merge."""

from collections.abc import Iterable
from dataclasses import dataclass

from nnsched.core.errors import require
from nnsched.core.levels import Feature, FeatureLevel
from nnsched.core.numbers import make_fields_plain


@dataclass(frozen=True, slots=True)
class MemoryPreference:
    """Start at a multiple of `alignment`, and round the length up to a multiple of `padding`."""

    alignment: int
    padding: int

    def __post_init__(self) -> None:
        make_fields_plain(self, "alignment", "padding")
        for name, value in (("alignment", self.alignment), ("padding", self.padding)):
            is_power = isinstance(value, int) and value > 0 and value.bit_count() == 1
            require(is_power, f"{name} must be a power of two, not {value!r}")


MINIMUM = MemoryPreference(16, 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def device_preference(level: FeatureLevel, reported: MemoryPreference | None = None) -> MemoryPreference:
    """The pair of a step on a device of this level. Only from level 31 can a device speak for itself."""
    if not Feature.MEMORY_PREFERENCE.exists_at(level):
        return MemoryPreference(64, 1)
    return reported or MemoryPreference(64, 64)


def fold(preferences: Iterable[MemoryPreference]) -> MemoryPreference:
    """The least preference that satisfies them all: among powers of two, each field's maximum."""
    every = [MINIMUM, *preferences]
    return MemoryPreference(max(each.alignment for each in every), max(each.padding for each in every))
