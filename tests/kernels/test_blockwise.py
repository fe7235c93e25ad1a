"""Products with weights that are quantised in blocks, and look-ups in them, at the edges of each tile."""

from unittest import mock

import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.program import Program
from nnsched.kernels.cuda.lowering import objections
from nnsched.kernels.simd import target
from nnsched.memory.packing import strategy_for
from tests.kernels.guarded import assert_agreement, check, guarded_hooks, random_values, run_guarded, table_of
from tests.kernels.test_layers import LANES


def weights(b, rows, depth, bits=4, size=32, codes="uint8", zeros=None, scales="float32"):
    """The operands and the attributes."""
    rng, shape = np.random.default_rng([rows, depth]), (rows, -(-depth // size))
    steps = (rng.uniform(-1, 1, shape) / 2**bits).astype(scales.removeprefix("b").replace("float16", "f2"))
    if scales == "bfloat16":
        steps = (steps.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    low = -(2 ** (bits - 1)) * (codes == "int8")
    points = zeros and b.constant(rng.uniform(low, low + 2**bits - 1, shape).astype(zeros))
    data = b.constant(random_values(rng, (rows, -(-depth * bits // 8)), codes))
    return (data, b.constant(steps), points), {"depth": depth, "bits": bits, "block_size": size}


def product(count, rows, depth, rounds=True, dtype="float32", **form):
    b = ModelBuilder()
    operands, attrs = weights(b, rows, depth, **form)
    x, bias = b.input("x", (count, depth), dtype), np.linspace(-1, 1, rows, dtype=dtype)
    return b.build(b.blockwise_fully_connected(x, *operands, bias, round_input=rounds, **attrs))


@pytest.mark.parametrize("rounds", [False, True])
def test_edges_of_tiles(rounds):
    for count in 1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17:
        for rows in 1, LANES, 2 * LANES - 1, 3 * LANES, 6 * LANES + 1:
            check(product(count, rows, 64 + count % 3 - 1, rounds))


FORMS = [
    {"zeros": "uint8", "scales": "bfloat16"},
    {"size": 16, "codes": "int8", "scales": "float16"},
    {"size": 128, "zeros": "float32"},
    {"size": 5, "codes": "int8", "zeros": "int8"},
    {"size": 1000, "bits": 8},
    {"bits": 8, "codes": "int8", "zeros": "int8"},
    {"bits": 2, "scales": "bfloat16"},
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_forms_of_weights(form):
    for count, rounds in (1, True), (7, True), (2, False):
        check(product(count, 6 * LANES - 3, 301, rounds, **form))
    b = ModelBuilder()
    operands, attrs = weights(b, 37, 301, **form)
    model = b.build(b.blockwise_gather(b.input("at", (2, 3), "int64"), *operands, **attrs))
    check(model, [np.array([[0, 36, LANES], [5, 5, LANES - 1]])])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_saturate(bits):
    b = ModelBuilder()
    data, scales = np.full((LANES, 8 * bits), 255, np.uint8), np.ones((LANES, 2), np.float32)
    x = b.input("x", (2, 64))
    model = b.build(b.blockwise_fully_connected(x, data, scales, depth=64, bits=bits, round_input=True))
    (result,) = run_guarded(table_of(model), [np.repeat(np.float32([[127], [-127]]), 64, 1)])
    np.testing.assert_array_equal(
        result, np.full((LANES, 2), 64 * 127 * (2 ** (bits - 1) - 1)).T * [[1], [-1]]
    )


def test_blocks_of_zeros_and_of_nan():
    x = np.zeros((3, 64), np.float32)
    x[1, :32], x[2, 40] = 1e-44, np.nan
    (result,) = run_guarded(table_of(product(3, LANES, 64)), [x])
    bias = np.linspace(-1, 1, LANES, dtype=np.float32)
    np.testing.assert_array_equal(result, [bias, bias, bias * np.nan])


@pytest.mark.skipif(not target.current().has_float16, reason="the processor cannot convert float16")
def test_float16_data():
    check(product(5, 3 * LANES, 64, dtype="float16", scales="float16"))


@pytest.mark.parametrize("count", [1, 40])
def test_threads_share_the_work(count):
    check(product(count, 40 * LANES + 5, 1024), threads=3)


def decoder(tokens):
    """The embedding is tied to the last layer."""
    b = ModelBuilder()
    (table, attrs), (inner, _) = weights(b, 50 * LANES + 3, 96), weights(b, 96, 96)
    x = b.blockwise_gather(b.input("tokens", (1, tokens), "int32"), *table, **attrs)
    x = b.add(x, b.blockwise_fully_connected(x, *inner, **attrs))
    return b.build(b.blockwise_fully_connected(x, *table, **attrs))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_lowering_and_one_packing_serve_a_prompt_and_a_token(threads):
    graph, context = decoder(None).graph, Context(threads, strategy_for(multi_axis=True))
    program, rng = Program(graph, context), np.random.default_rng(0)
    program.warm()
    program.run([np.zeros((1, 5), np.int32)], guarded_hooks())
    with mock.patch.object(program, "_trace", side_effect=AssertionError):
        for count in 256, 1, 2, 3, 7, 0:
            inputs = [rng.integers(0, 50 * LANES + 3, (1, count), np.int32)]
            assert_agreement(graph, inputs, program.run(inputs, guarded_hooks()))
    stored = sum(each.value.nbytes for each in graph.tensors if each.value is not None)
    assert context.constants.total_bytes() < 1.4 * stored


@pytest.mark.parametrize("index", [-1, 50 * LANES + 3])
def test_an_index_out_of_range(index):
    with pytest.raises(BadDataError, match="out of range"):
        run_guarded(table_of(decoder(2)), [np.int32([[0, index]])])


def test_the_gpu_declines_with_a_reason():
    assert objections(product(1, LANES, 64).graph) == ["there is no GPU kernel for BLOCKWISE_FULLY_CONNECTED"]
