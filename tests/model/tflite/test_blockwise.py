"""Weights that are quantised in blocks stay narrow, and give LiteRT's results."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnsched
from nnsched.ops.families.blockwise import packed
from tests.onnx_files import assert_close, assert_gives, kinds_in, noise
from tests.tflite_files import assemble, constant, operator, pack, run_litert, subgraph, tensor

CODES = np.random.default_rng(0).integers(-8, 8, (19, 96), np.int8)
SCALES = np.float16(np.random.default_rng(1).integers(1, 128, (19, 3)) / 1024)
"""LiteRT rounds them to bfloat16, which holds these."""
REAL = np.float32(CODES * np.repeat(np.float32(SCALES), 32, 1))


def file_of(x, y, operators, **details):
    """`operators` takes the weights."""
    weights = tensor(CODES.shape, "INT4", name="weights")
    weights.value = packed(CODES, 4)
    model = assemble(subgraph([x], [y, constant(SCALES)], operators(weights)))
    main = model.subgraphs[0]
    stored = next(each for each in main.tensors if each.name == "weights")
    stored.quantization = schema.QuantizationParametersT()
    stored.quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    fields = {"scales": main.outputs.pop(), "zeroPoints": -1, "blockSize": 32} | details
    stored.quantization.details = schema.BlockwiseQuantizationT(**fields)
    return pack(model)


def dense(shape=(2, 3, 96), keeps=True, **details):
    x, y = tensor(shape), tensor((*shape[:-1], 19) if keeps else (6, 19))
    options = {"keepNumDims": keeps, "fusedActivationFunction": 1}

    def operators(weights):
        return [
            operator(
                "FULLY_CONNECTED", [x, weights, constant(noise(19))], [y], "FullyConnectedOptions", **options
            )
        ]

    return file_of(x, y, operators, **details)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_hybrid_layer(keeps):
    data, x = dense(keeps=keeps), noise(2, 3, 96)
    (expected,) = run_litert(data, [x], reference=False)
    exact = np.maximum(x @ REAL.T + noise(19), 0).reshape(expected.shape)
    with nnsched.Runtime() as runtime:
        (result,) = runtime.compile_sync(nnsched.load(data)).run_sync(x)
    # LiteRT rounds the input by rows, and nnsched by blocks.
    assert_close(result, expected, 1e-2)
    assert np.std(result - exact) < 1.2 * np.std(expected - exact)


def test_a_look_up():
    x, y, at = tensor([3], np.int32), tensor([3, 96]), np.int32([18, 0, 7])
    data = file_of(x, y, lambda weights: [operator("EMBEDDING_LOOKUP", [x, weights], [y])])
    assert kinds_in(assert_gives(data, ([at], run_litert(data, [at])))) == {"BLOCKWISE_GATHER": 1}


def test_weights_that_are_dequantized_first():
    x, real, y = tensor([2, 96]), tensor(CODES.shape), tensor([2, 19])
    product = operator("FULLY_CONNECTED", [x, real, None], [y], "FullyConnectedOptions", keepNumDims=True)
    data = file_of(x, y, lambda weights: [operator("DEQUANTIZE", [weights], [real]), product])
    graph = assert_gives(data, ([noise(2, 96)], [noise(2, 96) @ REAL.T]))
    assert kinds_in(graph) == {"BLOCKWISE_FULLY_CONNECTED": 1}


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        ({"scales": 99}, "scales are in no tensor"),
        ({"scales": 0}, "must be a constant"),
        ({"blockSize": 16}, "scales must have shape"),
        ({"blockSize": 0}, "block_size must be positive"),
        ({"blockShape": [2, 32]}, "does not support: blockwise"),
    ],
)
def test_blocks_that_do_not_fit_are_refused(details, cause):
    with pytest.raises(nnsched.BadDataError, match=cause):
        nnsched.load(dense(**details))
