"""The operators that ONNX Runtime GenAI's builder writes."""

import numpy as np
import pytest

import nnsched
from tests.model.onnx.one_node import Stored, agrees, one_node
from tests.onnx_files import noise

HEADS = {"num_heads": 4, "kv_num_heads": 2}
ANGLES = noise(30, 8) * 3


def tables(pairs=8):
    return [Stored(each(ANGLES[:, :pairs])) for each in (np.cos, np.sin)]


def grouped(count, held, lengths, packed=False):
    batch, whole = len(lengths), 3 * noise(len(lengths), count, 128)
    parts = [whole, None, None] if packed else [each.copy() for each in np.split(whole, [64, 96], 2)]
    pasts = [None] * 2 if held is None else list(noise(2, batch, 2, held, 16))
    return [*parts, *pasts, np.int32(lengths) - 1, np.array(max(lengths), np.int32)]


STEPS = {
    "no past": (5, None, [5, 5]),
    "padded prompt": (19, 0, [19, 3]),
    "token": (1, 6, [7, 7]),
    "tokens of unequal pasts": (1, 6, [3, 7, 1]),
    "chunk": (9, 4, [13]),
    "prompt into spare room": (3, 9, [3, 2]),
    "token into spare room": (1, 9, [4, 6]),
}


@pytest.mark.parametrize("step", STEPS)
def test_grouped_attention_in_each_kind_of_step(step):
    options = {"do_rotary": 1, "local_window_size": 4, **HEADS}
    agrees("GroupQueryAttention", [*grouped(*STEPS[step]), *tables()], "y key value", **options)
    count, _, lengths = STEPS[step]
    bias = noise(1, 4, count, max(lengths))
    operands = [*grouped(*STEPS[step], packed=True), None, None, None, Stored(bias)]
    agrees("GroupQueryAttention", operands, "y key value", softcap=1.5, scale=0.4, **HEADS)


@pytest.mark.parametrize("step", ["padded prompt", "chunk"])
def test_grouped_attention_with_other_options(step):
    operands, (count, _, lengths) = grouped(*STEPS[step]), STEPS[step]
    agrees("GroupQueryAttention", operands, "y key value", causal=0, **HEADS)
    places = Stored(np.random.default_rng(0).integers(0, 10, (len(lengths), count)))
    options = {"do_rotary": 1, "rotary_interleaved": 1, **HEADS}
    agrees("GroupQueryAttention", [*operands, *tables(), places], "y key value", **options)


@pytest.mark.parametrize(
    ("more", "attrs", "message"),
    [
        ([None] * 4 + [noise(4)], {}, "with head_sink"),
        ([], {"smooth_softmax": 1}, "with smooth_softmax"),
        ([], {"sliding_window_cache": 1}, "with sliding_window_cache"),
        ([], {"k_quant_type": "PER_TENSOR"}, "with k_quant_type"),
        ([], {"kv_num_heads": 3}, "4 heads cannot share 3"),
        ([], {"do_rotary": 1}, "input 7 cannot be omitted"),
    ],
)
def test_what_grouped_attention_does_not_take_is_named(more, attrs, message):
    file, _ = one_node("GroupQueryAttention", grouped(1, 2, [3]) + more, "y key value", **HEADS | attrs)
    with pytest.raises(nnsched.BadDataError, match=message):
        nnsched.load(file)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    places = np.random.default_rng(0).integers(0, 30, (2, 5))
    partial = {"rotary_embedding_dim": 6, "num_heads": 3}
    for x in noise(2, 5, 48), noise(2, 3, 5, 16):
        agrees("RotaryEmbedding", [x, Stored(places), *tables()], interleaved=interleaved)
        agrees("RotaryEmbedding", [x, np.int64([7]), *tables(3)], interleaved=interleaved, **partial)


def test_simplified_normalizations():
    x, skip, (scale, bias) = noise(2, 5, 20), noise(1, 5, 20), map(Stored, noise(2, 20))
    agrees("SimplifiedLayerNormalization", [x, scale], "y inverse", domain="", epsilon=0.1)
    agrees("SimplifiedLayerNormalization", [x, Stored(noise(5, 20))], domain="", axis=1)
    agrees("SkipSimplifiedLayerNormalization", [x, skip, scale, bias], "y _ _ sum", epsilon=0.1)
    agrees("SkipSimplifiedLayerNormalization", [x, -x / 2, scale])
