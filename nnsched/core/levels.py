"""NNAPI's feature levels, one for each generation of drivers."""

from enum import IntEnum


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
