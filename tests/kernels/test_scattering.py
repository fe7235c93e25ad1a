import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.kernels.cpu import assembler, lowering
from nnsched.kernels.simd import target
from nnsched.ops.families.elements import Combine
from tests.kernels.guarded import check, random_values, run_guarded

LANES = target.current().lanes


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(assembler, "HANDOVER_CYCLES", 1)


def check_on(operation, *arrays, scale=0.0, **attrs):
    b = ModelBuilder()
    inputs = [
        b.input(f"x{at}", each.shape, each.dtype.name, scale=scale * (each.dtype == np.int8))
        for at, each in enumerate(arrays)
    ]
    return check(b.build(getattr(b, operation)(*inputs, **attrs)), list(arrays), threads=3)


def operands(shape, indices, updates, dtype="float32"):
    rng = np.random.default_rng(0)
    return random_values(rng, shape, dtype), indices, random_values(rng, updates, dtype)


def indices_within(extents, shape, dtype="int64"):
    """There are repeats among them, and negative ones."""
    return np.random.default_rng(1).integers(np.negative(extents), extents, shape).astype(dtype)


@pytest.mark.parametrize("combine", [Combine.REPLACE, Combine.ADD])
@pytest.mark.parametrize("row", [(), (LANES - 1,), (LANES,), (2, LANES + 1), (1100,)])
@pytest.mark.parametrize("extents", [(3,), (2, 3)])
def test_rows_are_updated_in_order(extents, row, combine):
    indices = indices_within(extents, (2, 5, len(extents)))
    check_on("update_nd", *operands((*extents, *row), indices, (2, 5, *row)), combine=combine)


@pytest.mark.parametrize(
    ("combine", "dtype"),
    [
        *((combine, "float32") for combine in (Combine.MUL, Combine.MAX, Combine.MIN)),
        *((Combine.REPLACE, "bool"), (Combine.ADD, "float16"), (Combine.MUL, "int64")),
        *((Combine.MAX, "uint8"), (Combine.MIN, "int16")),
    ],
)
def test_each_way_to_combine(combine, dtype):
    data, indices, updates = operands(
        (3, LANES + 2), indices_within(3, (4, 1), "int32"), (4, LANES + 2), dtype
    )
    if data.dtype.kind == "f":
        data[:, 0] = updates[1, 1] = updates[2, -1] = np.nan
    check_on("update_nd", data, indices, updates, combine=combine)


@pytest.mark.parametrize("combine", [Combine.REPLACE, Combine.ADD])
@pytest.mark.parametrize(
    ("shape", "axis", "updates"),
    [
        *(((5,), 0, (9,)), ((4, 5), 1, (4, 7)), ((4, 5), 0, (6, 1))),
        *(((4, 3, 5), axis, (3, 2, 4)) for axis in (0, 1, -1)),
        ((2, 3, 4, 5), 2, (2, 2, 9, 3)),
    ],
)
def test_elements_are_updated_in_order(shape, axis, updates, combine):
    arrays = operands(shape, indices_within(shape[axis], updates), updates)
    check_on("scatter_elements", *arrays, axis=axis, combine=combine)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 0), ("float16", 0), ("int8", 0.5), ("bool", 0)])
def test_scattered_rows_add_up(dtype, scale):
    _, indices, updates = operands(
        (), indices_within((4, 2), (12, 2), "int32") % [4, 2], (12, LANES + 1), dtype
    )
    check_on("scatter_nd", indices, updates, scale=scale, shape=(4, 2, LANES + 1))


@pytest.mark.parametrize("wrong", [-5, 4, 2**32])
@pytest.mark.parametrize("operation", ["update_nd", "scatter_elements"])
def test_an_index_out_of_range_is_an_error(operation, wrong):
    data, indices, updates = operands((4, 1), np.array([[-4], [3]]), (2, 1))
    table = check_on(operation, data, indices, updates)
    with pytest.raises(BadDataError, match=rf"\({operation.upper()}\).*out of range for an extent of 4"):
        run_guarded(table, [data, np.array([[0], [wrong]]), updates])


def test_scatter_nd_does_not_count_from_the_end():
    updates = np.ones(1, np.float32)
    with pytest.raises(BadDataError, match="out of range"):
        run_guarded(check_on("scatter_nd", np.array([[2]]), updates, shape=(3,)), [np.array([[-1]]), updates])


def test_the_kernels_need_no_index(monkeypatch):
    monkeypatch.setattr(lowering, "is_workable", lambda call: True)
    data, indices, updates = operands((4, 1), np.zeros((0, 1), np.int64), (0, 1))
    check_on("update_nd", data, indices, updates)
    check_on("scatter_elements", data, indices, updates)
    check_on("scatter_elements", data, indices.T, updates.T, axis=1)
    check_on("scatter_nd", indices, updates, shape=(4, 1))
