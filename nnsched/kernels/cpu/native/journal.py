"""The bytes that a run has overwritten in a burst's state, from which a run that fails can be undone.

A journal's first word is the length of its entries. Each is an address, a size, and that many bytes, padded
to whole words.
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from nnsched.graph.types import Array
from nnsched.kernels.simd.access import int64_at, load, set_int64, store
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.memory import pages

HEADER_BYTES = 8
_move_byte = staged(lambda to, source: store(to, load(source, "uint8", lanes=1)))


def entry_bytes(size: int) -> int:
    return 16 + (size + 7) // 8 * 8


@subroutine
def save(journal: int, address: int, size: int) -> None:
    """It does nothing if there is no journal. Only one task at a time may call it."""
    if journal:
        entry = journal + HEADER_BYTES + int64_at(journal, 0)
        set_int64(entry, 0, address)
        set_int64(entry, 1, size)
        for at in range(size):
            _move_byte(entry + 16 + at, address + at)
        set_int64(journal, 0, int64_at(journal, 0) + 16 + (size + 7) // 8 * 8)


def undo(journal: Array, state: Sequence[Array]) -> None:
    """Restores the arrays of the state. It goes backwards, since two entries may be for the same bytes.

    A run also saves what it patches in outputs that are not kept. Those are the caller's by now, or freed.
    """
    spans = [range(pages.address_of(array), pages.address_of(array) + array.nbytes) for array in state]
    words, start, moves = journal.view(np.int64).data, HEADER_BYTES, []
    while start < HEADER_BYTES + words[0]:
        address, size = words[start // 8], words[start // 8 + 1]
        if any(address in span for span in spans):
            moves.append((address, pages.address_of(journal) + start + 16, size))
        start += entry_bytes(size)
    for move in reversed(moves):
        ctypes.memmove(*move)
