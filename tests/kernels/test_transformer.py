import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.kernels.cpu.lowering import prepared
from nnsched.kernels.cpu.native.attention import block_queries, few_queries
from nnsched.kernels.lowering.epilogues import with_epilogues
from nnsched.kernels.lowering.sites import site_of
from nnsched.kernels.simd import target
from nnsched.ops.inference import with_shapes
from tests.attention_cases import CASES
from tests.fakes import model_of
from tests.kernels.guarded import check, random_values, run_guarded, table_of

LANES, BLOCK, FEW = target.current().lanes, block_queries(), few_queries()
NEEDS_FLOAT16 = pytest.mark.skipif(not target.current().has_float16, reason="the processor cannot convert it")
FLOATS = ["float32", pytest.param("float16", marks=NEEDS_FLOAT16)]


def attention(queries, keys, depth, value_depth, mask=None, dtype="float32", **attrs):
    b, heads = ModelBuilder(), 3
    shapes = (2, queries, heads * depth), (2, keys, heads * depth), (2, keys, heads * value_depth), mask
    inputs = [b.input(f"x{at}", shape, dtype) for at, shape in enumerate(shapes) if shape is not None]
    return b.build(b.attention(*inputs, heads=heads, scale=depth**-0.5, **attrs))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, FEW, FEW + 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK + 2])
def test_attention_below_at_and_above_each_tile(queries, causal):
    for keys, depth, value_depth in (
        (1, 1, 9),
        (7, 4, 3),
        (8, 33, 8),
        (9, 8, 1),
        (70, 16, 17),
        (17, 64, 165),
    ):
        for mask in (None, (2, 1, 1, keys), (queries, keys), (2, 3, queries, 1), ()):
            check(attention(queries, keys, depth, value_depth, mask, causal=causal), threads=2)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_attention_with_keys_and_whole_rows_masked_out(hidden):
    model, rng = attention(5, 6, 4, 4, mask=(5, 6)), np.random.default_rng(0)
    inputs = [random_values(rng, each.extents, "float32") for each in model.graph.types(model.graph.inputs)]
    inputs[3] = np.where(np.tri(5, 6, -1), 0, hidden).astype(np.float32)
    check(model, inputs)


@pytest.mark.parametrize("queries", [2, BLOCK + FEW + 1])
@pytest.mark.parametrize("make", CASES)
def test_attention_in_every_layout_and_at_the_extremes(make, queries):
    for case in make(queries):
        case.check(*run_guarded(table_of(case.model, threads=2), case.inputs))


@pytest.mark.parametrize("length", [1, LANES - 1, LANES, LANES + 1, 384])
@pytest.mark.parametrize("has_bias", [False, True])
def test_layer_normalization(length, has_bias):
    b = ModelBuilder()
    x, scale = b.input("x", (3, 70, length)), b.input("scale", (length,))
    check(b.build(b.layer_normalization(x, scale, b.neg(scale) if has_bias else None)), threads=2)


@pytest.mark.parametrize("queries", [1, BLOCK + 1])
@NEEDS_FLOAT16
def test_attention_in_float16(queries):
    for keys, depth, value_depth in (7, 4, 3), (70, 33, 81):
        for mask in None, (2, 1, 1, keys), (queries, keys), (2, 3, queries, 1):
            model = attention(queries, keys, depth, value_depth, mask, "float16", causal=mask is None)
            check(model, threads=2)
    assert [each.kind for each in prepared(model.graph).operations] == ["ATTENTION"]


@pytest.mark.parametrize("queries", [1, BLOCK + 1])
def test_attention_with_capped_scores(queries):
    check(attention(queries, LANES + 1, 8, 8, (queries, LANES + 1), softcap=0.7))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_normalization(dtype):
    for row in (1,), (LANES - 1,), (LANES,), (LANES + 1,), (3, 100):
        b = ModelBuilder()
        check(
            b.build(b.rms_normalization(b.input("x", (3, 70, *row), dtype), b.input("y", row, dtype))),
            threads=2,
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved, dtype):
    for width, kept in (2, 0), (LANES, LANES + 1), (2 * LANES, 0), (4 * LANES + 2, 1):
        for rows, angles in ((2, 3, 50), (2, 1, 50)), ((2, 5, 3), (5, 1)), ((1, 4), (2, 3, 1)), ((), ()):
            b = ModelBuilder()
            tables = [b.input(name, (*angles, width), dtype) for name in ("cos", "sin")]
            x = b.input("x", (*rows, width + kept), dtype)
            check(b.build(b.rotary_embedding(x, *tables, interleaved=interleaved)), threads=2)


def test_layer_normalization_of_values_far_from_zero():
    b, rng = ModelBuilder(), np.random.default_rng(0)
    model = b.build(b.layer_normalization(b.input("x", (4, 2, 100)), np.ones((2, 100), np.float32)))
    check(model, [random_values(rng, (4, 2, 100), "float32") + 100])


def test_formulas_that_a_built_model_spells_out_are_recognised_after_placement():
    def block(b, x):
        centred = b.sub(x, b.mean(x, axes=(2,), keep_dims=True))
        variance = b.mean(b.square(centred), axes=(2,), keep_dims=True)
        x = b.add(
            b.mul(b.mul(centred, b.rsqrt(b.add(variance, 1e-5))), np.arange(8, dtype=np.float32) / 8), 1
        )
        x = b.batch_matmul(b.softmax(b.batch_matmul(x, x, adj_y=True)), x)
        return b.mul(b.mul(x, 0.5), b.add(b.erf(b.mul(x, 0.5**0.5)), 1))

    model = model_of(block, (2, 5, 8))
    kinds = {each.kind for each in prepared(with_shapes(model.graph, [(2, 5, 8)])).operations}
    assert kinds - {"RESHAPE", "TRANSPOSE", "EXPAND_DIMS"} == {"LAYER_NORMALIZATION", "ATTENTION", "GELU"}
    assert len(model.graph.operations) == 17
    check(model)


def test_a_decoder_block_in_the_operations_of_litert_is_fused():
    def block(b, x, cos, sin):
        mean = b.mul(b.reduce_sum(b.mul(x, x), axes=(2,)), 1 / 8)
        gain = b.rsqrt(b.add(b.reshape(mean, shape=(2, 5, 1)), 1e-6))
        x = b.mul(b.mul(x, gain), np.arange(8, dtype=np.float32) / 8)
        first, second = (b.slice(x, begin=(0, 0, at), size=(2, 5, 4)) for at in (0, 4))
        halves = b.sub(b.mul(first, cos), b.mul(second, sin)), b.add(b.mul(second, cos), b.mul(first, sin))
        return b.concatenation(*halves, axis=2)

    shapes = (2, 5, 8), (5, 4), (5, 4)
    model = model_of(block, *shapes)
    kinds = {each.kind for each in prepared(with_shapes(model.graph, shapes)).operations}
    assert kinds == {"RMS_NORMALIZATION", "CONCATENATION", "ROTARY_EMBEDDING"}
    check(model)


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("activation", [lambda b, x: b.mul(x, b.logistic(x)), lambda b, x: b.gelu(x)])
def test_a_gated_feed_forward_is_only_its_layers(activation, rows):
    def block(b, x):
        weights = random_values(np.random.default_rng(0), (2, 3 * LANES + 1, 9), "float32")
        gate, up = (b.fully_connected(x, each, each[:, 0]) for each in weights)
        return b.mul(activation(b, gate), up)

    graph = (model := model_of(block, (rows, 9))).graph
    items = with_epilogues([site_of(graph, each) for each in graph.operations], graph.uses())
    assert [layer.is_gated for (layer,) in items] == [False, True]
    check(model, threads=2)


def appending(held, length):
    b = ModelBuilder()
    rows = (b.input(name, (2, 3, count, LANES + 1)) for name, count in (("past", held), ("new", 2)))
    model = b.build(b.append_rows(*rows, b.input("starts", (2,), "int32"), length=length))
    return model, [
        random_values(np.random.default_rng(0), (2, 3, n, LANES + 1), "float32") for n in (held, 2)
    ]


@pytest.mark.parametrize(("held", "length", "starts"), [(0, 2, [0, 0]), (4, 6, [4, 1]), (9, 5, [0, 3])])
def test_appending_rows(held, length, starts):
    model, rows = appending(held, length)
    check(model, [*rows, np.int32(starts)])


@pytest.mark.parametrize(("length", "start"), [(6, -1), (9, 5), (5, 4)])
def test_rows_that_would_be_out_of_place_are_refused(length, start):
    model, rows = appending(4, length)
    with pytest.raises(BadDataError, match="new rows must start within the past"):
        run_guarded(table_of(model), [*rows, np.int32([0, start])])
