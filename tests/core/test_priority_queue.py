import random
import weakref

import pytest

from nnsched import Fence, Priority
from nnsched.core.priority_queue import PATIENCE_SECONDS, PATIENCE_TURNS, PriorityQueue

LOW, MEDIUM, HIGH = Priority


def test_while_time_stands_still_order_is_by_priority_then_deadline_then_arrival():
    rng, backlog, keys = random.Random(1), PriorityQueue(), {}
    for arrival in range(3000):
        item, priority, deadline = rng.randrange(60), rng.choice(list(Priority)), rng.choice([None, 1, 2, 3])
        if (dice := rng.random()) < 0.6:
            backlog.add(item, priority, deadline)
            keys[item] = (-priority, deadline or 4, arrival)
        elif dice < 0.8:
            backlog.discard(item)
            keys.pop(item, None)
        elif keys:
            first = min(keys, key=keys.get)
            assert backlog.pop(0) == first
            del keys[first]
        assert len(backlog) == len(keys)


def served_beside_a_stream(backlog, priority, seconds_per_turn, turns):
    """The turns at which the items in the backlog come up, while ever more work with deadlines arrives."""
    served = {}
    for turn in range(turns):
        backlog.add(turn, priority, turn * seconds_per_turn + 1)
        if isinstance(item := backlog.pop(turn * seconds_per_turn), str):
            served[item] = turn
    return served


@pytest.mark.parametrize(("priority", "deadline"), [(LOW, None), (LOW, 0), (HIGH, None), (HIGH, 1e9)])
@pytest.mark.parametrize(("turn", "expected"), [(PATIENCE_SECONDS / 64, 64), (10, PATIENCE_TURNS)])
def test_nothing_starves_behind_a_stream(priority, deadline, turn, expected):
    backlog = PriorityQueue()
    backlog.add("patient", priority, deadline)
    assert served_beside_a_stream(backlog, HIGH, turn, 100) == {"patient": expected}


def test_each_priority_gets_its_turns_and_urgent_work_keeps_the_rest():
    backlog = PriorityQueue()
    for at in range(50):
        backlog.add(f"medium {at}", MEDIUM, None)
    backlog.add("low", LOW, None)
    served = served_beside_a_stream(backlog, HIGH, 10, 20)
    assert served == {"medium 0": 8, "low": 9, "medium 1": 17}


def test_a_long_queue_that_is_moving_does_not_hold_up_urgent_work():
    backlog = PriorityQueue()
    for at in range(100):
        backlog.add(at, LOW, None)
    assert [backlog.pop(10 * at) for at in range(50)] == list(range(50))
    backlog.add("urgent", HIGH, None)
    assert backlog.pop(1000) == "urgent"


def test_an_item_that_is_discarded_is_let_go():
    backlog, item = PriorityQueue(), Fence()
    backlog.add("stays", LOW, 1)
    backlog.add(item, LOW, 2)
    backlog.discard(item)
    item = weakref.ref(item)
    assert item() is None
