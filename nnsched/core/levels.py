"""NNAPI's feature levels, one for each generation of drivers, and what each of them brought."""

from enum import Enum, IntEnum


class FeatureLevel(IntEnum):
    HIDL_1_0 = 27
    HIDL_1_1 = 28
    HIDL_1_2 = 29
    HIDL_1_3 = 30
    AIDL_1 = 31
    AIDL_2 = 1000006
    AIDL_3 = 1000007
    AIDL_4 = 1000008

    @property
    def ordinal(self) -> int:
        """The number, from 1 to 8, by which NNAPI's documentation calls this level."""
        return list(FeatureLevel).index(self) + 1


L1, L2, L3, L4, L5, L6, L7, L8 = FeatureLevel


class Feature(Enum):
    """What drivers can do from some level on. An operation's own level is in its signature."""

    EXECUTION_PREFERENCE = L2, "an execution preference"
    DYNAMIC_OUTPUTS = L3, "an output of unknown shape"
    EMPTY_TENSORS = L3, "a zero-sized tensor"
    SELF_DESCRIPTION = L3, "a type and a version"
    COMPILATION_CACHE = L3, "a compilation cache"
    BURSTS = L3, "a burst"
    TIMING = L3, "timing"
    FENCES = L4, "waiting for a fence"
    SCHEDULING = L4, "a priority or a deadline"
    DEVICE_MEMORY = L4, "memory on the device"
    SIGNED_8_BITS = L4, "signed 8-bit data"
    PADDING = L5, "padding after a tensor"
    MEMORY_PREFERENCE = L5, "a memory preference"
    BINDINGS = L8, "a reusable execution"
    OPERATIONS_BEYOND_NNAPI = L8, "an operation that NNAPI lacks"

    def __init__(self, level: FeatureLevel, description: str) -> None:
        self.level, self.description = level, description

    def exists_at(self, level: int) -> bool:
        return level >= self.level

    def refusal(self, level: int) -> str:
        """Why a device of that level cannot do this."""
        return lacks(self.description, self.level, level)


def lacks(what: str, needed: int, level: int) -> str:
    return f"{what} needs feature level {needed:d}, and the device has {level:d}"
