"""A few of the random graphs. `make differential` runs many."""

import numpy as np
import pytest

from tests.differential.comparison import FORMATS, disagreement, open_runtimes


@pytest.fixture(scope="module")
def runtimes():
    with open_runtimes() as runtimes:
        yield runtimes


@pytest.mark.parametrize("format_", FORMATS)
def test_the_peer_agrees(runtimes, format_):
    """The CPU takes fewer, since each of its first graphs needs new kernels."""
    for seed in range(40):
        found = disagreement(format_, seed, runtimes if seed < 4 else {"reference": runtimes["reference"]})
        assert found is None, found


@pytest.mark.parametrize("format_", FORMATS)
def test_the_tolerance_catches_small_errors(format_):
    """Those are a tenth of a percent in float32, five percent in float16, or eight steps."""
    caught = []
    for trace in map(FORMATS[format_], range(20)):
        exact = [value.arrays[0] for value in trace.outputs]
        assert trace.complaint(0, exact) is None
        factor = 1.05 if trace.dtype == np.float16 else 1.001
        with np.errstate(over="ignore"):
            wrong = [np.asarray(x * factor if x.dtype.kind == "f" else x ^ 8, x.dtype) for x in exact]
        caught.append(trace.complaint(0, wrong) is not None)
    assert sum(caught) >= 16
