from collections import deque

import numpy as np
import pytest

from nnsched import Priority
from nnsched.devices.remote.coalescing import (
    CHUNK_BYTES,
    MAX_CHUNKS,
    CallCoalescer,
    RunCall,
    from_chunks,
    to_chunks,
)

LANE = 1, Priority.MEDIUM


def order(number, priority=Priority.MEDIUM, deadline=None):
    return RunCall(number, (1, priority, deadline, 2.0, False), [], [])


def sizes_under_load(clients, seconds):
    """Each client sends another run when its last returns."""
    calls, sizes = CallCoalescer(), []
    away = deque(call for number in range(clients) for call in calls.add(order(number)))
    for _ in range(100):
        sizes.append(len(back := away.popleft()))
        away += calls.returned(LANE, len(back), seconds)
        away += (call for each in back for call in calls.add(each))
    assert sorted(each.number for call in (*away, *calls.flush()) for each in call) == [*range(clients)]
    return set(sizes[50:])


def test_only_quick_runs_that_would_queue_anyway_travel_together():
    assert sizes_under_load(16, 0.005) == {8}
    assert sizes_under_load(2, 0.005) == sizes_under_load(16, 1.0) == sizes_under_load(16, None) == {1}
    assert max(sizes_under_load(16, 0.03)) == 3


def test_an_urgent_run_waits_for_no_other():
    calls = CallCoalescer()
    assert [len([*calls.add(order(number))]) for number in range(4)] == [1] * 4
    assert not [*calls.returned(LANE, 1, 0.001), *calls.add(order(4))]
    for urgent in (order(5, Priority.HIGH), order(6, deadline=1.0)):
        assert [*calls.add(urgent)] == [[urgent]]
    assert [*calls.flush()] == [[order(4)]]


@pytest.mark.parametrize(("size", "count"), [(0, 1), (CHUNK_BYTES, 3), (MAX_CHUNKS * CHUNK_BYTES, 1)])
def test_runs_arrive_whole_in_small_pieces_or_in_one_large(size, count):
    tensors = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    parts = to_chunks([RunCall(number, (), [each, None], [None]) for number, each in enumerate(tensors)])
    assert len(parts) == count
    assert count == 1 or max(map(len, parts)) <= CHUNK_BYTES
    for number, order in zip(range(2), from_chunks(parts), strict=True):
        assert (order.number, order.inputs[1]) == (number, None)
        np.testing.assert_array_equal(order.inputs[0], tensors[number])
