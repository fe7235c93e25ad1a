"""The operators that ONNX Runtime's optimisers and its dynamic quantiser write."""

from unittest import mock

import numpy as np
import pytest

import nnsched
from nnsched.kernels.cpu.program import Program
from tests.model.onnx.one_node import Stored, agrees, one_node
from tests.onnx_files import agreeing_on_the_cpu, assert_close, kinds_in, noise, onnx_file, session_of

LOWEST = float(np.finfo(np.float32).min)


def weights(*shape):
    return Stored(noise(*shape))


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def masks(queries, keys):
    """In each of their forms. The second batch sees no key in the first."""
    raw = integers(0, 2, 2, queries, keys)
    raw[..., 0] = 1
    return {
        "none": None,
        "ends": np.int32([keys - 1, 0]),
        "ends and starts": np.int32([keys, 3, 2, 1]),
        "by key": raw[:, 0].copy(),
        "by query": Stored(raw),
    }


@pytest.mark.parametrize("mask", masks(1, 1))
def test_attention_with_each_form_of_mask(mask):
    x, layer = noise(2, 5, 8), [weights(8, 20), weights(20)]
    options = {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 12], "mask_filter_value": LOWEST}
    agrees("Attention", [x, *layer, masks(5, 5)[mask], None, weights(1, 2, 5, 5)], **options)
    parts = x, noise(2, 7, 8), noise(2, 7, 12)
    if mask != "ends and starts":
        options = {"num_heads": 2, "scale": 0.3, "mask_filter_value": -2.0}
        agrees("MultiHeadAttention", [*parts, weights(28), masks(5, 7)[mask], weights(2, 1, 5, 7)], **options)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("queries", [1, 4])
def test_attention_with_a_past(queries, unidirectional):
    x, past, mask = noise(3, 2, queries, 8), noise(2, 2, 2, 3, 4), masks(queries, queries + 3)["by key"]
    options, layer = {"num_heads": 2, "unidirectional": unidirectional}, [weights(8, 24), weights(24)]
    agrees("Attention", [x[0], *layer, mask, past], "y present", **options)
    agrees("Attention", [x[0], *layer], **options)
    graph = agrees("MultiHeadAttention", [*x, layer[1], mask, None, *past], "y key value", **options)
    for present in graph.outputs[1:]:
        assert [each.kind for each in graph.operations if present in each.reads] == ["ATTENTION"]
    agrees("MultiHeadAttention", [x[0], *past, layer[1]], **options)


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_with_8_bit_weights(dtype, columns):
    """The weights are small, since some processors saturate the sums of pairs of products."""
    low = -60 if dtype is np.int8 else 0
    matrix, zero = (Stored(integers(low, low + 120, *shape, dtype=dtype)) for shape in ((8, 24), columns))
    scale, bias = Stored(np.asarray(0.01 + noise(*columns) / 200)), weights(24)
    x, x_scale, x_zero = (
        integers(0, 256, 2, 5, 8, dtype=np.uint8),
        Stored(np.float32(0.01)),
        Stored(np.uint8(99)),
    )
    agrees("DynamicQuantizeMatMul", [noise(2, 5, 8), matrix, scale, zero, bias])
    agrees("DynamicQuantizeMatMul", [noise(2, 5, 8), matrix, scale])
    agrees("MatMulIntegerToFloat", [x, matrix, x_scale, scale, x_zero, zero, bias])
    agrees("QAttention", [x, matrix, bias, x_scale, scale, np.int32([5, 2]), x_zero, zero], num_heads=2)


def test_a_dynamically_quantised_input_makes_a_layer_of_8_bit_weights():
    text = """(float[N, 8] x) => (float[N, 6] y) {
        q, s, z = DynamicQuantizeLinear (x) y = com.microsoft.MatMulIntegerToFloat (q, w, s, scale, z)
    }"""
    file = onnx_file(text, w=integers(-60, 60, 8, 6, dtype=np.int8), scale=np.float32(0.01))
    assert kinds_in(agreeing_on_the_cpu(file, [noise(3, 8)])) == {"ROUND_TO_8_BITS": 1, "FULLY_CONNECTED": 1}


@pytest.mark.parametrize("columns", [(), (24,)])
def test_a_quantised_lstm(columns):
    matrices = [Stored(integers(0, 120, 2, rows, 24, dtype=np.uint8)) for rows in (5, 6)]
    zero = Stored(np.full((2, *columns), 60, np.uint8))
    scale = Stored(0.01 + noise(2, *columns) / 200)
    rest = [*matrices, weights(2, 48), None, None, None, None, scale, zero, scale, zero]
    for steps in 1, 7:
        operands = [noise(steps, 3, 5), *rest]
        agrees("DynamicQuantizeLSTM", operands, "y h c", direction="bidirectional", hidden_size=6)


def test_embeddings():
    words, segments, mask = integers(0, 9, 2, 5), integers(0, 2, 2, 5), np.int32(np.arange(5) < [[5], [2]])
    shapes = (9, 8), (6, 8), (2, 8), (8,), (8,)
    word, place, _, *norm = tables = [weights(*shape) for shape in shapes]
    agrees("EmbedLayerNormalization", [words, segments, *tables, mask], "y counts sum", epsilon=0.1)
    agrees(
        "EmbedLayerNormalization", [words, None, word, place, None, *norm, None, words[:1] % 6], "y counts"
    )
    steps = [Stored(integers(0, 256, *shape, dtype=np.uint8)) for shape in shapes]
    codings = [
        *(Stored(np.float32(n / 500)) for n in range(1, 6)),
        *(Stored(np.uint8(n)) for n in range(120, 125)),
    ]
    agrees("QEmbedLayerNormalization", [words, segments, *steps, mask, *codings], "y counts")


def test_normalizations():
    x, (scale, shift, bias) = noise(2, 5, 8), map(Stored, noise(3, 8))
    agrees("SkipLayerNormalization", [x, noise(5, 8), scale, shift, bias], "y _ _ sum", epsilon=0.1)
    agrees("SkipLayerNormalization", [x, x[::-1].copy(), scale])
    text = "(float[N, L, 8] x) => (float[N, L, 8] y) { y = LayerNormalization (x, scale) }"
    agreeing_on_the_cpu(onnx_file(text, 11, scale=scale.array), [x])


@pytest.mark.parametrize(
    ("kind", "has_bias", "attrs"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_the_gelu_family(kind, has_bias, attrs):
    agrees(kind, [4 * noise(2, 5, 8), *[weights(8)] * has_bias], **attrs)


@pytest.mark.parametrize(
    ("activation", "numbers"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_fused_convolution(activation, numbers):
    operands = [noise(2, 4, 5, 6), weights(6, 2, 3, 1), weights(6), noise(2, 6, 3, 6)]
    options = {"activation": activation, "group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1]}
    agrees("FusedConv", operands, **options | ({"activation_params": numbers} if numbers else {}))


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "Relu"},
        {"activation": "LeakyRelu", "activation_alpha": 0.2, "alpha": 0.5},
        {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 0.7, "transA": 1},
        {
            "activation": "HardSigmoid",
            "activation_alpha": 0.3,
            "activation_beta": 0.4,
            "transB": 1,
            "beta": 2.0,
        },
    ],
)
def test_a_fused_gemm(attrs):
    agrees("FusedGemm", [noise(6, 6), Stored(noise(6, 6)[::-1]), weights(6)], **attrs)


@pytest.mark.parametrize(
    "names", ["", "transA", "transB", "transBatchA transB", "transBatchA transA transBatchB"]
)
def test_a_fused_product(names):
    flags = dict.fromkeys(names.split(), 1)
    agrees("FusedMatMul", list(noise(2, 3, 3, 3, 3)), alpha=0.7, **flags)


@pytest.mark.parametrize(
    ("kind", "operands", "attrs", "message"),
    [
        ("FusedGemm", [noise(2, 2)] * 2, {"activation": "ScaledTanh"}, "with the activation ScaledTanh"),
        ("FusedConv", [noise(1, 1, 2), weights(1, 1, 1)], {"activation": "Clip"}, "needs 2 parameters"),
        ("MultiHeadAttention", [noise(1, 2, 2, 3, 4)], {"num_heads": 2}, "with packed inputs"),
        ("MultiHeadAttention", [noise(1, 2, 8)] * 3, {}, "do not divide into None heads"),
        ("Attention", [noise(1, 2, 8), weights(8, 25)], {"num_heads": 2}, "25 columns"),
        ("Attention", [noise(1, 2, 8), weights(8, 24)], {"num_heads": 2, "do_rotary": 1}, "with do_rotary"),
        ("SkipLayerNormalization", [noise(1, 2, 8)], {}, "cannot have 1 inputs"),
    ],
)
def test_what_is_not_taken_is_named(kind, operands, attrs, message):
    with pytest.raises(nnsched.BadDataError, match=message):
        nnsched.load(one_node(kind, operands, **attrs)[0])


def test_a_dynamically_quantised_convolution_with_a_bias_in_integers_is_computed_in_floats():
    text = """(float[N, 3, L] x) => (float[N, 4, M] y) {
        q, s, z = DynamicQuantizeLinear (x) step = Mul (s, scale) sums = ConvInteger (q, w, z)
        steps = Div (bias, step) whole = Cast <to = 6> (steps) total = Add (sums, whole)
        real = Cast <to = 1> (total) y = Mul (real, step)
    }"""
    file = onnx_file(
        text, w=integers(0, 120, 4, 3, 2, dtype=np.uint8), scale=np.float32(0.01), bias=noise(4, 1)
    )
    graph = agreeing_on_the_cpu(file, [noise(2, 3, 7)])
    (layer,) = (each for each in graph.operations if each.kind == "CONV_2D")
    assert graph.tensors[layer.outputs[0]].type.kind.is_float


def test_a_fused_encoder_is_lowered_once_for_all_extents():
    text = """(int32[N, L] words, int32[N, L] mask) => (float[N, L, 8] y) {
        x, counts = com.microsoft.EmbedLayerNormalization (words, "", table, table, "", scale, scale, mask)
        a = com.microsoft.Attention <num_heads = 2> (x, qkv, bias, counts)
        b = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (a, x, x, bias, mask)
        c = com.microsoft.SkipLayerNormalization (b, x, scale, scale)
        y = com.microsoft.BiasGelu (c, scale)
    }"""
    file = onnx_file(text, table=noise(70, 8), scale=noise(8), qkv=noise(8, 24), bias=noise(24))
    session = session_of(file)
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(file))
        with mock.patch.object(Program, "_trace", side_effect=AssertionError("a new shape was lowered")):
            for batch, length in (1, 1), (1, 9), (3, 70), (2, 1):
                mask = np.int32(np.arange(length) <= integers(0, length, batch, 1))
                feed = {"words": integers(0, 70, batch, length), "mask": mask}
                assert_close(net.run_sync(feed)[0], session.run(None, feed)[0], 2e-5)
