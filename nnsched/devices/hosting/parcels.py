"""Packs runs into the arguments of one call through Ray, so that small tensors bypass its object store."""

import pickle
from collections.abc import Sequence
from typing import Any

from nnsched.devices.hosting.convoys import Order

PIECE_BYTES = 100_000
"""Ray stores an argument above 100 KiB, which costs twice as much as the rest of the call."""
MOST_PIECES = 20
"""More would cost more than the store does."""


def wrapped(orders: list[Order]) -> Sequence[object]:
    size = sum(array.nbytes for order in orders for array in order.inputs if array is not None)
    if size > MOST_PIECES * PIECE_BYTES:
        return [orders]
    data = pickle.dumps(orders, pickle.HIGHEST_PROTOCOL)
    return [data[at : at + PIECE_BYTES] for at in range(0, len(data), PIECE_BYTES)]


def unwrapped(parts: Sequence[Any]) -> list[Order]:
    orders: list[Order] = pickle.loads(b"".join(parts)) if isinstance(parts[0], bytes) else parts[0]
    return orders
