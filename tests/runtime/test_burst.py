import asyncio
import gc
import weakref

import pytest

from nnsched import BadDataError, BadStateError, Error, Fence, Model, ModelBuilder
from tests.fakes import floats, plus_one


def accumulator(shape=(1,)):
    b = ModelBuilder()
    total = b.add(b.input("x", (1,)), b.input("before", shape))
    return b.build(negated=b.neg(total), after=total)


@pytest.fixture
async def stateful(runtime):
    return await runtime.compile(Model(accumulator().graph, state=(floats(100),)))


async def test_a_run_starts_from_the_initial_state_which_callers_do_not_see(stateful):
    assert (stateful.inputs.names, stateful.outputs.names) == (("x",), ("negated",))
    for result in (await stateful.run(1), await stateful.run(1), await stateful.start(1)):
        assert [each.item() for each in result] == [-101]


async def test_each_burst_keeps_its_own_state(stateful):
    async with stateful.burst() as first:
        with stateful.burst() as second:
            results = await first.run(1), second.run_sync(10), await first.run(1), await stateful.run(1)
    assert [result[0].item() for result in results] == [-101, -110, -102, -101]
    with pytest.raises(BadStateError, match="closed"):
        await first.run(1)


async def test_a_run_that_fails_or_is_cancelled_leaves_the_state(stateful, device):
    burst = stateful.burst()
    await burst.run(1)
    task = asyncio.create_task(burst.run(1, after=[Fence()]))
    await asyncio.sleep(0)
    with pytest.raises(BadStateError, match="busy"):
        await burst.run(1)
    task.cancel()
    await asyncio.wait([task])
    device.fails = {"run"}
    with pytest.raises(Error, match="run broke"):
        await burst.run(1)
    device.fails = set()
    assert (await burst.run(1))[0].item() == -102


async def test_a_carried_input_starts_at_zero_unless_given(runtime):
    burst = (await runtime.compile(accumulator())).burst(carry={"after": "before"})
    first = await burst.run(1)
    assert first["after"].item() == 1
    first["after"][:] = 1000
    assert [(await burst.run(*given))["after"].item() for given in ([{"x": 2}], [1, 50], [1])] == [3, 51, 52]


async def test_a_carried_input_of_unknown_size_must_be_given_at_first(runtime):
    burst = (await runtime.compile(accumulator((None,)))).burst(carry={"after": "before"})
    with pytest.raises(BadDataError, match="'before'"):
        await burst.run(1)
    await burst.run(1, floats(1, 2))
    assert (await burst.run(1))["after"].tolist() == [3, 4]


@pytest.mark.parametrize(
    "carry",
    [{"nothing": "x"}, {"after": "nowhere"}, {"after": "x"}, {"after": "before", "negated": "before"}, ["x"]],
)
async def test_a_bad_carry_is_refused_at_once(runtime, carry):
    with pytest.raises(BadDataError):
        (await runtime.compile(accumulator((2,)))).burst(carry=carry)


async def test_closing_a_burst_drops_the_token_by_which_devices_know_it(runtime, device):
    burst = (await runtime.compile(plus_one())).burst()
    await burst.run(floats(1, 2, 3))
    await runtime.aclose()
    token = weakref.ref(device.executed[0].burst)
    device.executed.clear(), device.submitted.clear(), burst.close(), gc.collect()
    assert token() is None
