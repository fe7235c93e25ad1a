"""`outputs=`, and carried state that stays where it was computed."""

import asyncio
import threading
from unittest import mock

import numpy as np
import pytest

import nnsched
from nnsched import BadDataError, ModelBuilder, Runtime
from nnsched.devices import CpuDevice, Kind, ReferenceDevice, cpu_state
from nnsched.devices.cpu import CpuStep
from nnsched.devices.cpu_state import CpuState
from nnsched.kernels.cpu.program import Program
from nnsched.ops.reference import run_graph
from tests.decoders import FORMS, Decoder
from tests.fakes import KeepingDevice, floats, model_of

HEADS, DEPTH, ROWS = 2, 16, 24
CARRY = {"keys": "past_keys", "values": "past_values", "memory_out": "memory"}
SUBMITTED = {"timing": True}
"""Runs this small would otherwise be computed inline, on copies."""


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def decoder():
    """It attends to its past, and to a memory that it hands on unchanged. A bad token fails it at its end."""
    b = ModelBuilder()
    x, token = b.input("x", (None, HEADS, None, DEPTH)), b.input("token", (1,), Kind.INT32)
    past_keys, past_values = (
        b.input(name, (None, HEADS, None, DEPTH)) for name in ("past_keys", "past_values")
    )
    memory = b.input("memory", (None, HEADS, ROWS, DEPTH))
    keys, values = b.concatenation(past_keys, x, axis=2), b.concatenation(past_values, b.tanh(x), axis=2)
    y = b.add(*(b.attention(x, *pair, heads=HEADS, scale=0.3) for pair in ((keys, values), (memory, memory))))
    return b.build(
        y=b.gather(y, token, axis=2),
        keys=keys,
        values=values,
        memory_out=b.reshape(memory, shape=(-1, HEADS, ROWS, DEPTH)),
    )


def fixed_cache(kind):
    b = ModelBuilder()
    x, token = b.input("x", (1, HEADS, 2, DEPTH)), b.input("token", (1,), Kind.INT32)
    at = b.input("at", (4,) if kind == "slice" else (1, HEADS, 2, 3), Kind.INT32)
    cache = b.input("cache", (1, HEADS, ROWS, DEPTH))
    updated = b.dynamic_update_slice(cache, x, at) if kind == "slice" else b.update_nd(cache, at, x)
    y = b.attention(x, updated, updated, heads=HEADS, scale=0.3)
    return b.build(y=b.gather(y, token, axis=2), updated=updated)


def position(kind, row):
    if kind == "slice":
        return np.int32([0, 0, row, 0])
    return np.int32([[[[0, head, row + at] for at in range(2)] for head in range(HEADS)]])


class Conversation:
    """Runs a burst beside the reference, which is handed each state in full."""

    def __init__(self, model, burst, carry, state):
        self.graph, self.burst, self.carry, self.state, self.first = (
            model.graph,
            burst,
            carry,
            state,
            dict(state),
        )

    async def step(self, given, **options):
        graph, feed = self.graph, {"token": np.int32([0]), **given}
        inputs = [(self.state | feed)[graph.tensors[index].name] for index in graph.inputs]
        result = await self.burst.run(self.first | feed, **SUBMITTED, **options)
        names = ["y", *self.carry]
        expected = dict(zip(names, run_graph(graph, inputs), strict=True))
        for name in result.names:
            np.testing.assert_allclose(result[name], expected[name], atol=1e-5, strict=True)
        self.state, self.first = {to: expected[name] for name, to in self.carry.items() if to}, {}
        return result

    @property
    def kept(self):
        return self.burst._state.kept


def start(model, net, rng, batch=1, carry=CARRY):
    empty = normal(rng, batch, HEADS, 0, DEPTH)
    state = {"past_keys": empty, "past_values": empty, "memory": normal(rng, batch, HEADS, ROWS, DEPTH)}
    return Conversation(model, net.burst(carry, outputs=["y"]), carry, state)


@pytest.fixture
async def cpu():
    async with Runtime([CpuDevice(2)], strict=True) as runtime:
        yield runtime


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def three_outputs():
    b = ModelBuilder()
    x = b.input("x", (3,))
    return b.build(a=b.add(x, 1), b=b.add(x, 2), c=b.add(x, 3))


@pytest.mark.parametrize("options", [{}, SUBMITTED])
async def test_outputs_names_the_results_in_order(cpu, options):
    net, x = await cpu.compile(three_outputs()), floats(0, 0, 0)
    execution = net.start(x, outputs=["c", "a"], **options)
    assert execution.outputs.names == ("c", "a")
    for result in (
        await net.run(x, outputs=["c", "a"], **options),
        net.run_sync(x, outputs=(-1, 0), **options),
        await net.bind(x).run(outputs=["c", "a"], **options),
        await net.burst(outputs=["b"]).run(x, outputs=["c", "a"], **options),
        await execution,
    ):
        assert {name: result[name][0] for name in result.names} == {"c": 3, "a": 1}
        assert [each[0] for each in result] == [3, 1]
    assert len(await net.run(x, outputs=[], **options)) == 0
    out = np.empty(3, np.float32)
    (b,) = await net.run(x, outputs=["b"], out=out, **options)
    assert (b is out, out[0]) == (True, 2)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [("a", r"list of names, such as \['a'\]"), (["d"], "no 'd' among"), (["a", 0], "twice"), ({"a"}, "list")],
)
async def test_bad_outputs_are_refused(cpu, outputs, message):
    net = await cpu.compile(three_outputs())
    with pytest.raises(BadDataError, match=message):
        await net.run(floats(0, 0, 0), outputs=outputs)
    with pytest.raises(BadDataError, match=message):
        net.burst(outputs=outputs)


@pytest.mark.parametrize("batch", [1, 3])
async def test_a_cache_grows_in_place_and_moves_only_when_it_doubles(cpu, rng, batch):
    talk = start(model := decoder(), await cpu.compile(model), rng, batch)
    await talk.step({"x": normal(rng, batch, HEADS, 5, DEPTH)})
    await talk.step({"x": normal(rng, batch, HEADS, 1, DEPTH)})
    with (
        mock.patch.object(cpu_state, "_holding", wraps=cpu_state._holding) as moves,
        mock.patch.object(CpuState, "read") as copies,
    ):
        for count in [1] * 70 + [200, 1, 2]:
            await talk.step({"x": normal(rng, batch, HEADS, count, DEPTH)})
    assert (moves.call_count, copies.call_count, talk.kept.inputs) == (2 * 2, 0, {2, 3, 4})


async def test_kept_state_can_be_read_and_set(cpu, rng):
    talk = start(model := decoder(), await cpu.compile(model), rng)

    async def step(given=None, **options):
        return await talk.step({"x": normal(rng, 1, HEADS, 1, DEPTH), **(given or {})}, **options)

    for _ in range(3):
        await step()
    for wanted in (["y", "keys"], ["memory_out"], ["values", "keys", "memory_out"]):
        result = await step(outputs=wanted)
        earlier = [each.copy() for each in result]
        await step()
        await step()
        assert all(map(np.array_equal, result, earlier))
        for each in result:
            each[...] = np.nan
        await step()
    await step({"memory": normal(rng, 1, HEADS, ROWS, DEPTH)})
    await step({"past_keys": (past := normal(rng, 1, HEADS, 2, DEPTH)), "past_values": past[..., ::-1]})
    talk.state = {name: each.copy() for name, each in talk.state.items()}
    past[...] = np.nan
    await step({"x": normal(rng, 1, HEADS, 1, 2 * DEPTH)[..., ::2]})
    assert talk.kept.inputs == {2, 3, 4}


async def test_a_cache_of_which_only_a_part_is_carried(cpu, rng):
    carry = {"keys": "past_keys", "memory_out": "memory"}
    net = await cpu.compile(model := decoder())
    talk = start(model, net, rng, carry=carry)
    talk.carry = {"keys": "past_keys", "values": None, "memory_out": "memory"}
    for length in range(4):
        await talk.step(
            {"x": normal(rng, 1, HEADS, 1, DEPTH), "past_values": normal(rng, 1, HEADS, length, DEPTH)}
        )
    assert talk.kept.inputs == {4}


async def test_a_failed_run_leaves_a_growing_cache_as_it_was(cpu, rng):
    talk = start(model := decoder(), await cpu.compile(model), rng)
    for count in (3, 1, 100, 1):
        await talk.step({"x": normal(rng, 1, HEADS, count, DEPTH)})
        with pytest.raises(BadDataError, match="out of range"):
            await talk.burst.run(
                np.full((1, HEADS, 90, DEPTH), np.nan, np.float32), np.int32([99]), **SUBMITTED
            )
        with pytest.raises(BadDataError):
            await talk.burst.run(normal(rng, 2, HEADS, 1, DEPTH), np.int32([0]), **SUBMITTED)


@pytest.mark.parametrize("kind", ["slice", "scatter"])
async def test_a_fixed_cache_is_patched_in_place_and_a_failed_run_is_undone(cpu, rng, kind):
    net, carry = await cpu.compile(model := fixed_cache(kind)), {"updated": "cache"}
    talk = Conversation(model, net.burst(carry, ["y"]), carry, {"cache": normal(rng, 1, HEADS, ROWS, DEPTH)})
    await talk.step({"x": normal(rng, 1, HEADS, 2, DEPTH), "at": position(kind, 0)})
    store = talk.kept.store
    for row in range(0, ROWS - 2, 3):
        for _ in range(row % 2 + 1):
            with pytest.raises(BadDataError, match="out of range"):
                await talk.burst.run(
                    normal(rng, 1, HEADS, 2, DEPTH), np.int32([99]), position(kind, 1), **SUBMITTED
                )
        await talk.step({"x": normal(rng, 1, HEADS, 2, DEPTH), "at": position(kind, row)})
        await net.run(normal(rng, 1, HEADS, 2, DEPTH), 0, position(kind, 5), talk.state["cache"], **SUBMITTED)
    assert talk.kept.store is store
    await talk.step({"x": normal(rng, 1, HEADS, 2, DEPTH), "at": position(kind, 7)}, outputs=["updated"])


@pytest.mark.parametrize("kind", ["growing", "slice"])
async def test_a_run_that_is_cancelled_after_its_device_is_done_changes_nothing(cpu, rng, kind):
    if kind == "growing":
        talk, given = start(model := decoder(), await cpu.compile(model), rng), lambda _: {}
    else:
        net, carry = await cpu.compile(model := fixed_cache(kind)), {"updated": "cache"}
        talk = Conversation(
            model, net.burst(carry, ["y"]), carry, {"cache": normal(rng, 1, HEADS, ROWS, DEPTH)}
        )

        def given(row):
            return {"at": position(kind, row)}

    done, submit = threading.Event(), CpuStep.submit

    def watched(*arguments):
        (fence := submit(*arguments)).add_callback(lambda _: done.set())
        return fence

    for row in range(4):
        await talk.step({"x": normal(rng, 1, HEADS, 2, DEPTH), **given(row)})
        done.clear()
        with mock.patch.object(CpuStep, "submit", watched):
            feed = {"x": normal(rng, 1, HEADS, 2, DEPTH), "token": 0, **given(0)}
            task = asyncio.create_task(talk.burst.run(feed, **SUBMITTED))
            await asyncio.sleep(0)
        assert done.wait(60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_fallback_gets_the_state_that_the_failed_device_kept(rng):
    async with Runtime([CpuDevice(1), ReferenceDevice()]) as runtime:
        talk = start(model := decoder(), await runtime.compile(model), rng)
        for _ in range(3):
            await talk.step({"x": normal(rng, 1, HEADS, 2, DEPTH)})
        assert talk.kept
        with mock.patch.object(CpuStep, "submit", side_effect=nnsched.Error("it broke")):
            assert (await talk.step({"x": normal(rng, 1, HEADS, 1, DEPTH)})).fallbacks
        for _ in range(3):
            await talk.step({"x": normal(rng, 1, HEADS, 1, DEPTH)})


async def test_an_unwanted_carried_output_stays_in_its_device_s_memory():
    gpu = KeepingDevice()
    async with Runtime([gpu, CpuDevice(1)], strict=True) as runtime:
        model = model_of(lambda b, x, y: (b.add(x, y), b.mul(y, 10)), (3,), (3,))
        net = await runtime.compile(model, devices=[gpu])
        with net.burst({"output_0": "y"}, outputs=["output_1"]) as burst:
            assert [(await burst.run(floats(1, 1, 1)))[0][0] for _ in range(4)] == [0, 10, 20, 30]
            assert gpu.reads == []
            assert (await burst.run(floats(1, 1, 1), outputs=[0]))[0].tolist() == [5, 5, 5]
            assert (await burst.run(floats(1, 1, 1)))[0][0] == 50


@pytest.mark.parametrize("form", FORMS)
async def test_each_form_of_exported_decoder_keeps_its_cache_in_place(cpu, rng, tmp_path, form):
    exported, seen, cache = Decoder(form), 0, {}
    (path := tmp_path / "decoder.onnx").write_bytes(exported.file)
    net = await cpu.compile(path)
    tracing = mock.patch.object(Program, "_trace", autospec=True, side_effect=Program._trace)
    with (
        net.burst(exported.carry, outputs=["logits"]) as chat,
        tracing as traces,
    ):
        for count in (7, 1, 1, 3, 1):
            feed = exported.feed(rng.integers(exported.vocabulary, size=(1, count)), past=seen)
            expected = exported.expected(feed | cache)
            given = {name: each for name, each in feed.items() if name not in cache}
            (logits,) = await chat.run(given, **SUBMITTED)
            np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
            seen, cache = seen + count, exported.carried(expected)
        assert (len(chat._state.kept.inputs), traces.call_count) == (len(cache), 0)


@pytest.mark.parametrize("kind", ["slice", "scatter"])
async def test_undoing_a_run_touches_only_the_caches_that_are_kept(cpu, rng, kind):
    b, shape = ModelBuilder(), (1, HEADS, ROWS, DEPTH)
    x, token = b.input("x", (1, HEADS, 2, DEPTH)), b.input("token", (1,), Kind.INT32)
    at = b.input("at", position(kind, 0).shape, Kind.INT32)
    keys, values = (
        b.dynamic_update_slice(cache, x, at) if kind == "slice" else b.update_nd(cache, at, x)
        for cache in (b.input("past_keys", shape), b.input("past_values", shape))
    )
    y = b.gather(b.attention(x, keys, values, heads=HEADS, scale=0.3), token, axis=2)
    net = await cpu.compile(b.build(y=y, keys=keys, values=values))
    burst = net.burst({"keys": "past_keys"}, outputs=["values"])
    rows, given = normal(rng, 1, HEADS, 2, DEPTH), normal(rng, *shape)
    await burst.run(rows, 0, position(kind, 0), given, **SUBMITTED)
    with mock.patch.object(burst, "_commit"):  # As if it were cancelled at the last moment.
        (out,) = await burst.run(rows, 0, position(kind, 4), given, **SUBMITTED)
    out[...] = 7
    (kept,) = await burst.run(rows, 0, position(kind, 0), given, outputs=["keys"], **SUBMITTED)
    assert (out == 7).all()
    assert not kept[:, :, 2:].any()


async def test_a_pending_input_of_unknown_shape_is_checked_beside_kept_state(cpu):
    b = ModelBuilder()
    x, past = b.input("x", (4,)), b.input("past", (300,))
    net = await cpu.compile(b.build(y=b.neg(x), same=b.reshape(past, shape=(300,))))
    b = ModelBuilder()
    x = b.input("x", (5,))
    positives = await cpu.compile(b.build(b.gather_nd(x, b.where(b.greater(x, 0.0)))))
    with net.burst({"same": "past"}, outputs=["y"]) as burst:
        for _ in range(2):
            (y,) = await burst.run(positives.start(floats(1, 2, 0, 3, 4)).outputs[0])
            assert y.tolist() == [-1, -2, -3, -4]
        assert burst._state.kept
        with pytest.raises(BadDataError, match=r"input 'x' takes shape \[4\], not \[2\]"):
            await burst.run(positives.start(floats(1, 2, 0, 0, 0)).outputs[0])
