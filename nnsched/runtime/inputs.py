"""How checked arguments become the slots that devices read."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from nnsched.devices.interface import Slot
from nnsched.graph.types import Array
from nnsched.memory.preference import MemoryPreference
from nnsched.runtime.arguments import Argument
from nnsched.runtime.buffers import Borrowed, Following, copy_of, padding_of
from nnsched.runtime.domains import Stored
from nnsched.runtime.execution import PendingOutput
from nnsched.runtime.executor import Shapes


def is_contiguous(argument: Argument) -> TypeGuard[Array]:
    return isinstance(argument, np.ndarray) and argument.flags.c_contiguous and argument.flags.aligned


def is_strided(slot: Slot) -> bool:
    """Or misaligned. Then a device gets a copy."""
    return (array := slot.array) is not None and not (array.flags.c_contiguous and array.flags.aligned)


def shapes_given(arguments: Sequence[Argument]) -> Shapes:
    return tuple(
        None if each is None else each.type.shape if isinstance(each, PendingOutput) else each.shape
        for each in arguments
    )


def slot_for(argument: Argument, preference: MemoryPreference, borrowing: bool) -> Slot:
    if argument is None:
        return Slot()
    if isinstance(argument, PendingOutput):
        return Following(argument.slot)
    if isinstance(argument, Stored):
        return argument.slot()
    padding = padding_of(argument)
    if borrowing or padding is not None:
        return Borrowed(argument, padding or 0)
    return copy_of(argument, preference)
