"""Large dense layers keep their weights in 16 bits where that is exact, and share them with an embedding."""

import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.core import spill
from nnsched.kernels.simd import target
from tests.kernels.guarded import check, run_guarded
from tests.kernels.test_layers import LANES

DEPTH = 131


def weights(form, columns):
    values = np.random.default_rng(0).standard_normal((columns, DEPTH), np.float32)
    if form == "float16":
        return values.astype(np.float16).astype(np.float32)
    narrow = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    narrow[-1, -1] = narrow[-1, -1] if form == "bfloat16" else 1 + 2.0**-20
    return narrow


def constant_bytes(table):
    return sum(each.data.nbytes for each in table.code.constants)


@pytest.mark.parametrize("form", ["bfloat16", "float16", "all but one"])
@pytest.mark.parametrize("is_turned", [False, True])
def test_products(form, is_turned, monkeypatch):
    monkeypatch.setattr(spill, "PIECE_BYTES", 20_000)
    is_narrow = form == "bfloat16" or (form == "float16" and target.current().has_float16)
    for rows, columns in (1, 48 * 9 + 5), (9, 48 * 6), (2, 48 * 6 + 2 * LANES - 1):
        b, values = ModelBuilder(), weights(form, columns)
        x = b.batch_matmul(
            b.input("x", (rows, DEPTH)), values.T if is_turned else values, adj_y=not is_turned
        )
        table = check(b.build(b.add(x, values[:, 0])), threads=2)
        assert (constant_bytes(table) < 0.7 * values.nbytes) == is_narrow


def tied(values):
    b = ModelBuilder()
    table = b.constant(values)
    rows = b.gather(table, b.input("tokens", (4,), "int32"))
    return b.build(rows, b.fully_connected(rows, table))


@pytest.mark.parametrize("form", ["bfloat16", "all but one"])
def test_an_embedding_reads_the_panels_of_its_layer(form):
    values, tokens = (
        weights(form, 48 * 6 + 2 * LANES - 1),
        np.int32([0, 48 * 6 - 1, 48 * 6, 48 * 6 + 2 * LANES - 2]),
    )
    table = check(tied(values), [tokens])
    np.testing.assert_array_equal(run_guarded(table, [tokens])[0], values[tokens])
    assert constant_bytes(table) < 1.1 * values.nbytes
    with pytest.raises(BadDataError, match="out of range"):
        run_guarded(table, [tokens + 1])
