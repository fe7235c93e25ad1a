import numpy as np
import pytest

from nnsched import ModelBuilder
from nnsched.kernels.cpu import assembler
from nnsched.kernels.simd import target
from nnsched.ops.families.resampling import Filter, Grid
from nnsched.ops.families.warping import Beyond, Blend
from nnsched.ops.reference import run_graph
from tests.kernels.guarded import check, random_values, run_guarded, table_of

LANES = target.current().lanes
SIZES = [
    (5, {"size": 4 * LANES + 1}),
    (40, {"size": 7}),
    (6, {"size": 1}),
    (1, {"size": 3}),
    (9, {"size": 5, "scale": 0.6}),
]


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(assembler, "HANDOVER_CYCLES", 1)


def resampling(shape, source="float32", **attrs):
    b = ModelBuilder()
    return b.build(b.resample(b.input("x", shape, source), **{"axis": 1, "grid": Grid.HALF_PIXEL, **attrs}))


@pytest.mark.parametrize(
    ("filter_", "grid", "attrs"),
    [
        *((Filter.LINEAR, grid, {}) for grid in Grid),
        *((filter_, Grid.ASYMMETRIC, {}) for filter_ in list(Filter)[:4]),
        (Filter.CUBIC, Grid.HALF_PIXEL, {}),
        (Filter.LINEAR, Grid.HALF_PIXEL, {"antialias": True}),
        (Filter.CUBIC, Grid.ALIGN_CORNERS, {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}),
        (Filter.LINEAR, Grid.TF_CROP_AND_RESIZE, {"start": 1.3, "end": -0.2, "outside_value": 7}),
        (Filter.FLOOR, Grid.TF_CROP_AND_RESIZE, {"start": -0.3, "end": 1e30, "outside_value": 7}),
    ],
)
def test_every_filter_and_grid(filter_, grid, attrs):
    for extent, size in SIZES:
        for inner in (1, 3, LANES, LANES + 3):
            check(resampling((2, extent, inner), filter=filter_, grid=grid, **size, **attrs), threads=3)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64"])
@pytest.mark.parametrize("inner", [1, LANES + 1])
def test_the_nearest_element_is_copied_in_any_type(dtype, inner):
    check(resampling((2, 7, inner), dtype, filter=Filter.CEIL, size=19), threads=3)


@pytest.mark.parametrize(
    ("source", "result"),
    [("uint8", "uint8"), ("float32", "int8"), ("float32", "uint32"), ("float16", "float16")],
)
def test_blends_are_rounded_and_saturate(source, result):
    model = resampling((1, 4), source, filter=Filter.CUBIC, grid=Grid.ASYMMETRIC, size=8, dtype=result)
    high = 255 if source == "uint8" else 127
    x = np.array([[0, 0, high, high]], source)
    exact = np.array([[0, -3 / 32, 0, 0.5, 1, 35 / 32, 1, 1]]) * high
    if np.dtype(result).kind != "f":
        exact = np.rint(exact).clip(np.iinfo(result).min, np.iinfo(result).max)
    for (actual,) in (run_guarded(table_of(model), [x]), run_graph(model.graph, [x])):
        np.testing.assert_array_equal(actual, exact.astype(result), strict=True)


def check_warp(shape, points, dtype="float32", **attrs):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    image = random_values(rng, shape, dtype)
    grid = 1.5 * random_values(rng, (shape[0], *points, len(points)), dtype)
    grid.flat[:8] = [-1, 1, 0, 0.5, np.nan, np.inf, -np.inf, -0.25]
    image[0, 0] = np.nan
    inputs = b.input("image", shape, dtype), b.input("grid", grid.shape, dtype)
    check(b.build(b.grid_sample(*inputs, **attrs)), [image, grid], threads=3)


@pytest.mark.parametrize(
    ("blend", "beyond", "aligned"),
    [*((blend, beyond, (blend + beyond) % 2 == 0) for blend in Blend for beyond in Beyond)],
)
def test_every_way_to_sample_a_grid(blend, beyond, aligned):
    for shape in ((2, 6, 4, 1), (3, 5, 1, LANES), (2, 7, 8, LANES + 3)):
        check_warp(shape, (3, LANES + 1), blend=blend, beyond=beyond, align_corners=aligned)


def test_grids_of_other_ranks_and_types():
    check_warp((2, 9, 3), (LANES + 1,), "float16")
    check_warp((2, 6, 4, 5, 3), (2, 3, 5), blend=Blend.CUBIC)


def test_padding_with_zeros_hides_what_lies_at_the_border():
    b = ModelBuilder()
    model = b.build(b.grid_sample(b.input("image", (1, 2, 2, 1)), b.input("grid", (1, 1, 1, 2))))
    inputs = [np.full((1, 2, 2, 1), np.inf, np.float32), np.full((1, 1, 1, 2), 3, np.float32)]
    assert run_guarded(table_of(model), inputs)[0] == run_graph(model.graph, inputs)[0] == 0
