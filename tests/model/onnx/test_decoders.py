"""Decoders in each export form give ONNX Runtime's results, and come to one form inside."""

from unittest import mock

import numpy as np
import pytest

import nnsched
from nnsched.kernels.cpu.program import Program
from tests.decoders import FORMS, GROWING_FORMS, Decoder
from tests.onnx_files import assert_close, kinds_in

VARIANTS = [
    *map(Decoder, FORMS),
    Decoder("genai", packed=False, window=3, key_heads=1),
    Decoder("optimum", window=3, key_heads=1),
    Decoder("merged", key_heads=4),
    Decoder("standard", key_heads=1),
]


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, 50, shape)


def converse(net, decoder, batch, lengths):
    past, cache = 0, {}
    for length in lengths:
        feed = decoder.feed(tokens(batch, length), past) | cache
        results = net.run_sync(feed)
        for name, expected in decoder.expected(feed).items():
            assert_close(results[name], expected, 2e-5)
        past, cache = past + length, decoder.carried(results)


@pytest.mark.parametrize("decoder", VARIANTS, ids=str)
def test_a_conversation_agrees_and_is_lowered_once(decoder):
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(decoder.file))
        converse(net, decoder, 1, [5, 1, 3])
        with mock.patch.object(Program, "_trace", side_effect=AssertionError("a new shape was lowered")):
            converse(net, decoder, 1, [19, 1, 1, 35, 2])
        converse(net, decoder, 3, [4, 1, 1])


@pytest.mark.parametrize("decoder", [each for each in VARIANTS if each.form in GROWING_FORMS], ids=str)
def test_the_cache_is_a_concatenation_that_only_attention_reads(decoder):
    graph = nnsched.load(decoder.file).graph
    graph = graph.operations[-1].attrs["then_branch"] if decoder.form == "merged" else graph
    for present in graph.outputs[1:]:
        (join,) = (each for each in graph.operations if present in each.outputs)
        past = join.inputs[0]
        assert (join.kind, len(join.inputs), past in graph.inputs) == ("CONCATENATION", 2, True)
        assert {each.kind for each in graph.operations if past in each.reads and each is not join} <= {
            "SHAPE"
        }
        assert [each.kind for each in graph.operations if present in each.reads] == ["ATTENTION"]
    assert kinds_in(graph)["ATTENTION"] == decoder.layers


def test_prompts_of_unequal_length():
    decoder = Decoder("genai", window=4)
    feed = decoder.feed(tokens(3, 20), mask=np.arange(20) < [[20], [1], [13]])
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(decoder.file))
        results = net.run_sync(feed)
        for name, expected in decoder.expected(feed).items():
            assert_close(results[name], expected, 2e-5)
        mask = np.hstack([feed["attention_mask"], np.ones((3, 1))])
        with pytest.raises(nnsched.BadDataError, match="past must hold just the earlier tokens"):
            net.run_sync(decoder.feed(tokens(3, 1), 20, mask) | decoder.carried(results))
