import pytest

from tests.soak import soak


@pytest.mark.parametrize(("backend", "runs"), [("asyncio", 2000), ("trio", 500)])
def test_a_short_soak(backend, runs):
    report = soak(runs, seed=1, backend=backend)
    assert {"right", "fell back", "late", "inherited", "cancelled by scope"} <= report.outcomes.keys()
    assert report.blocks[-1] < 1.1 * report.blocks[len(report.blocks) // 2]
