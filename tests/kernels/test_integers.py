"""Kernels whose results must be exact: integer arithmetic, casts, and positions."""

import numpy as np
import pytest

from nnsched import Error, ModelBuilder
from nnsched.ops.reference import run_graph
from tests.kernels.guarded import run_guarded, table_of
from tests.kernels.test_rules import WIDTHS


def check_exactly(operation, *values, **attrs):
    """Gives the table."""
    b = ModelBuilder()
    inputs = [b.input(f"x{at}", value.shape, value.dtype) for at, value in enumerate(values)]
    results = getattr(b, operation)(*inputs, **attrs)
    model = b.build(*(results if isinstance(results, tuple) else [results]))
    table = table_of(model, threads=3)
    for actual, expected in zip(run_guarded(table, values), run_graph(model.graph, values), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return table


def edges(dtype):
    if dtype == "float32":
        return np.float32([0, -0.0, 0.1, 1, -1, 2.7, -2.7, 6, 300.5, -3e9, 3e9, np.inf, -np.inf, np.nan])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 1, -1, 2, 6, 7, -7, 40, 100]).astype(dtype)


@pytest.mark.parametrize(
    ("operation", "dtypes", "attrs"),
    [
        ("floor_div", "float32 int32 int64 uint8", {}),
        ("floor_mod", "float32 int64 int8", {}),
        ("div", "int32", {}),
        ("div", "int32 int64", {"truncate": True}),
        ("add", "int64 int8", {"activation": "relu6"}),
        ("right_shift", "int64 uint8", {}),
        ("bitwise_xor", "int16", {}),
        ("less", "uint8", {}),
    ],
)
def test_every_pair_of_edge_values(operation, dtypes, attrs):
    for dtype in dtypes.split():
        check_exactly(operation, edges(dtype)[:, None], edges(dtype), **attrs)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_sign(dtype):
    check_exactly("sign", edges(dtype))


@pytest.mark.parametrize(
    ("source", "wish"),
    [
        *(("float32", {"dtype": dtype}) for dtype in ("int32", "uint8", "int8", "bool")),
        *(("int64", {"dtype": dtype}) for dtype in ("int32", "uint8", "bool", "float32")),
        *((source, {"dtype": "uint8", "scale": 0.5}) for source in ("float32", "int32")),
    ],
)
def test_casts(source, wish):
    check_exactly("cast", edges(source), **wish)


def test_a_cast_to_int64_keeps_large_numbers():
    check_exactly("cast", np.float32([-1e30, -3e9, -2.7, 1e18, np.nan]), dtype="int64")


@pytest.mark.parametrize(
    ("operation", "dtype", "index"),
    [
        ("argmax", "float32", "int64"),
        ("argmin", "float32", "int32"),
        ("argmax", "uint8", "int32"),
        ("argmin", "int64", "int64"),
    ],
)
@pytest.mark.parametrize("axis", [1, -1])
def test_the_first_extreme_wins(operation, dtype, index, axis):
    rng = np.random.default_rng(0)
    for width in WIDTHS:
        values = rng.choice(edges(dtype), (9, 5, width))
        values[0], values[1], values[2] = (
            edges(dtype)[0],
            edges(dtype)[1],
            rng.choice(edges(dtype)[:2], width),
        )
        check_exactly(operation, values, axis=axis, dtype=index)


@pytest.mark.parametrize(
    ("dtype", "lower_index_first"), [("float32", True), ("float32", False), ("int32", False)]
)
def test_top_k(dtype, lower_index_first):
    values = np.random.default_rng(0).choice(edges(dtype), (2, 3, 37))
    values[0, 0] = edges(dtype)[0]
    for k in (1, 2, 10, 37):
        check_exactly("topk_v2", values, k=k, lower_index_first=lower_index_first)


@pytest.mark.parametrize("operation", ["mean", "reduce_sum", "reduce_max"])
def test_integer_reductions(operation):
    values = np.random.default_rng(0).choice(edges("int32"), (3, 1, 22))
    for axes in ([2], [0, 1], [0, 2], []):
        check_exactly(operation, values, axes=axes)


@pytest.mark.parametrize(("dtype", "axis"), [("float32", 1), ("float32", -1), ("int32", -1), ("int64", 0)])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_sums(dtype, axis, exclusive, reverse):
    for width in WIDTHS:
        values = np.random.default_rng(0).uniform(-99, 99, (3, 4, width)).astype(dtype)
        check_exactly("cumsum", values, axis=axis, exclusive=exclusive, reverse=reverse)


DATA = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


@pytest.mark.parametrize(("axis", "batch_dims"), [(1, 1), (2, 1), (2, 2), (3, -1)])
def test_gather_in_batches(axis, batch_dims):
    indices = np.random.default_rng(0).integers(0, 3, (2, 3, 4))
    check_exactly("gather", DATA, indices, axis=axis, batch_dims=batch_dims)


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_gather_nd_checks_each_coordinate(depth):
    indices = np.random.default_rng(0).integers(0, DATA.shape[:depth], (3, 7, depth))
    table = check_exactly("gather_nd", DATA, indices)
    for wrong in (-1, DATA.shape[depth - 1], 2**32):
        indices[-1, -1] = *[0] * (depth - 1), wrong
        with pytest.raises(Error, match=r"GATHER_ND.*out of range"):
            run_guarded(table, [DATA, indices])


@pytest.mark.parametrize("patch", [(1, 3, 4, 5), (2, 1, 4, 5), (2, 2, 3, 2), (2, 3, 4, 5)])
def test_an_update_stays_inside(patch):
    for starts in ([1, 1, 1, 1], [-5, 2**31 - 1, 0, 9]):
        update = -np.arange(np.prod(patch), dtype=np.float32).reshape(patch)
        check_exactly("dynamic_update_slice", DATA, update, np.int32(starts))
