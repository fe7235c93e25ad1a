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
    Decoder("optimum", dynamo=True),
    Decoder("standard", key_heads=1, dynamo=True),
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


@pytest.mark.parametrize("decoder", VARIANTS, ids=lambda each: each.form)
def test_a_conversation_agrees_and_is_lowered_once(decoder):
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(decoder.file))
        converse(net, decoder, 1, [5, 1, 3])
        with mock.patch.object(Program, "_trace", side_effect=AssertionError("a new shape was lowered")):
            converse(net, decoder, 1, [19, 1, 1, 35, 2])
        converse(net, decoder, 3, [4, 1, 1])


@pytest.mark.parametrize(
    "decoder", [each for each in VARIANTS if each.form in GROWING_FORMS], ids=lambda each: each.form
)
def test_the_cache_is_its_past_with_more_rows_and_only_attention_reads_it(decoder):
    graph = nnsched.load(decoder.file).graph
    graph = graph.operations[-1].attrs["then_branch"] if decoder.form == "merged" else graph
    for present in graph.outputs[1:]:
        (join,) = (each for each in graph.operations if present in each.outputs)
        assert join.kind == ("APPEND_ROWS" if decoder.form == "genai" else "CONCATENATION")
        assert join.inputs[0] in graph.inputs
        for index, reader in (join.inputs[0], join.kind), (present, "ATTENTION"):
            assert [
                each.kind for each in graph.operations if index in each.reads and each.kind != "SHAPE"
            ] == [reader]
    counts = [kinds_in(graph)[kind] for kind in ("ATTENTION", "ROTARY_EMBEDDING", "RMS_NORMALIZATION")]
    assert counts == [decoder.layers, 2 * decoder.layers, 2 * decoder.layers + 1]


@pytest.mark.parametrize("capacity", [0, 30])
def test_a_batch_of_unequal_lengths_in_a_cache_that_grows_or_has_room(capacity):
    decoder, mask = Decoder("genai", window=4), np.arange(20) < [[20], [1], [13]]
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(decoder.file))
        feed = decoder.feed(tokens(3, 20), mask=mask)
        cache = {name: np.ones((3, 2, capacity, 16), np.float32) for name in decoder.carry.values()}
        for past in range(20, 23):
            results = net.run_sync(feed | cache)
            for name, expected in decoder.expected(feed | cache).items():
                assert_close(results[name], expected, 2e-5)
            mask = np.hstack([mask, np.ones((3, 1))])
            feed, cache = decoder.feed(tokens(3, 1), past, mask), decoder.carried(results)


async def test_a_failed_run_gives_back_the_rows_that_it_overwrote_in_place():
    """The first batch goes back to an early row, and only then does the second prove to be too long."""
    decoder, mask = Decoder("genai"), np.arange(9) < [[9], [4]]
    prompt = decoder.feed(tokens(2, 9), mask=mask)
    step = decoder.feed(tokens(2, 1), 9, np.hstack([mask, [[1], [1]]]))
    async with nnsched.Runtime() as runtime:
        net = await runtime.compile(nnsched.load(decoder.file))
        async with net.burst(decoder.carry, outputs=["logits"]) as burst:
            await burst.run(prompt, timing=True)
            assert burst._state.kept
            with pytest.raises(nnsched.BadDataError, match="new rows must start within the past"):
                await burst.run(
                    decoder.feed(tokens(2, 1) // 2, 9, [[1] * 2 + [0] * 8, [2] * 10]), timing=True
                )
            (logits,) = await burst.run(step, timing=True)
    assert_close(logits, decoder.expected(step | decoder.carried(decoder.expected(prompt)))["logits"], 2e-5)
