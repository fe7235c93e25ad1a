from collections import deque

from nnsched import Priority
from nnsched.devices.hosting.convoys import Convoys, Order

LANE = 1, Priority.MEDIUM


def order(number, priority=Priority.MEDIUM, deadline=None):
    return Order(number, (1, priority, deadline, 2.0, False), [], [])


def sizes_under_load(clients, seconds):
    """Each client sends another run when its last returns."""
    convoys, sizes = Convoys(), []
    away = deque(convoy for number in range(clients) for convoy in convoys.add(order(number)))
    for _ in range(100):
        sizes.append(len(back := away.popleft()))
        away += convoys.returned(LANE, len(back), seconds)
        away += (convoy for each in back for convoy in convoys.add(each))
    assert sorted(each.number for convoy in (*away, *convoys.flush()) for each in convoy) == [*range(clients)]
    return set(sizes[50:])


def test_only_quick_runs_that_would_queue_anyway_travel_together():
    assert sizes_under_load(16, 0.005) == {8}
    assert sizes_under_load(2, 0.005) == sizes_under_load(16, 1.0) == sizes_under_load(16, None) == {1}
    assert max(sizes_under_load(16, 0.03)) == 3


def test_an_urgent_run_waits_for_no_other():
    convoys = Convoys()
    assert [len([*convoys.add(order(number))]) for number in range(4)] == [1] * 4
    assert not [*convoys.returned(LANE, 1, 0.001), *convoys.add(order(4))]
    for urgent in (order(5, Priority.HIGH), order(6, deadline=1.0)):
        assert [*convoys.add(urgent)] == [[urgent]]
    assert [*convoys.flush()] == [[order(4)]]
