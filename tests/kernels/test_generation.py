import math

import numpy as np
import pytest

from nnsched import ModelBuilder
from nnsched.graph.sizes import Algebra
from nnsched.kernels.cpu import assembler
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.lowering import lower
from nnsched.kernels.simd import target
from nnsched.memory.packing import strategy_for
from nnsched.ops.reference import run_graph
from tests.kernels.guarded import run_guarded, table_of

LANES = target.current().lanes


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(assembler, "HANDOVER_CYCLES", 1)


@pytest.mark.parametrize("count", [1, LANES, 7 * LANES + 1])
@pytest.mark.parametrize(
    ("dtype", "start", "delta"),
    [("int32", -3, 2), ("int64", 2**40, -(2**33)), ("float32", 5, -1), ("float32", 0.1, 0.3)],
)
def test_a_range_is_exact(dtype, start, delta, count):
    b = ModelBuilder()
    graph = b.build(b.range(start=start, limit=start + count * delta, delta=delta, dtype=dtype)).graph
    context = Context(3, strategy_for(multi_axis=True))
    table = lower(graph, context, Algebra(), (), lambda: None).bind({})  # A program would fold it.
    np.testing.assert_array_equal(run_guarded(table, [])[0], run_graph(graph, [])[0], strict=True)


def noise_table(shape, normal):
    b = ModelBuilder()
    return table_of(b.build(b.random(shape=shape, normal=normal)), threads=3)


@pytest.mark.parametrize("count", [1, LANES, LANES + 1, 7 * LANES - 1])
def test_noise_fills_its_output_afresh(count):
    table = noise_table([count], normal=True)
    draws = np.array([run_guarded(table, [])[0] for _ in range(4)])
    assert np.isfinite(draws).all()
    assert (draws.std(0) > 0).all()


@pytest.mark.parametrize("normal", [False, True])
def test_noise_has_its_distribution(normal):
    """It cannot be seeded, so the limits are such that chance exceeds them less than once in 10**12 runs."""
    (draws,) = run_guarded(noise_table([3 * 2**16], normal), [])
    shares = (1 + np.vectorize(math.erf)(draws / math.sqrt(2))) / 2 if normal else draws
    spread = 1 / math.sqrt(draws.size)
    assert normal or 0 <= draws.min() <= draws.max() < 1
    assert np.abs(np.sort(shares) - np.linspace(0, 1, draws.size)).max() < 4 * spread
    assert abs(draws.var() / (1 if normal else 1 / 12) - 1) < 12 * spread
    for lag in (1, LANES, 2 * LANES, draws.size // 3):  # Another lane, the pair, the next step, another task.
        for values in (shares, np.abs(shares - 0.5)):
            assert abs(np.corrcoef(values, np.roll(values, lag))[0, 1]) < 8 * spread
