import pytest

from nnsched import CancelledError, DeadlineError, ModelBuilder
from nnsched.ops.reference import run_graph
from tests.fakes import FakeDevice, doubling_until, floats, model_of, names


@pytest.fixture(params=[(27, True), (30, True), (30, False)], ids=["old", "fenced", "staged"])
def driver(request):
    level, prompt = request.param
    return FakeDevice("driver", level, takes={"ADD", "MUL"}, figure=0.5, prompt=prompt)


@pytest.fixture
def compile_split(open_runtime, driver, device):
    return lambda model: open_runtime(driver, device).compile(model, placement="android")


def collatz():
    """Counts the rounds to reach 1, with an IF in a WHILE, a fixed input and a value that is not output."""
    one = [(1,)] * 3
    halve = model_of(lambda b, x: b.mul(x, 0.5), (1,))
    grow = model_of(lambda b, x: b.add(b.mul(x, 3), 1), (1,))

    def body(b, count, value, goal):
        even = b.equal(b.mul(b.floor(b.mul(value, 0.5)), 2), value)
        return b.add(count, 1), b.if_(even, value, then_branch=halve, else_branch=grow)

    condition = model_of(lambda b, count, value, goal: b.greater(value, goal), *one)
    b = ModelBuilder()
    start = b.input("start", (1,))
    return b.build(b.while_([0.0], start, [1.0], condition=condition, body=model_of(body, *one), outputs=1))


async def test_nested_control_flow_runs_across_devices(compile_split):
    net = await compile_split(collatz())
    assert set(names(net.plan)) == {"driver", "cpu"}
    assert [(await net.run(start))[0].item() for start in (1, 6, 7)] == [0, 8, 16]


async def test_branches_may_pass_values_through_and_write_to_out(compile_split):
    through = model_of(lambda b, x: (x, b.constant([7.0])), (1,))
    twice = model_of(lambda b, x: (y := b.add(x, x), y), (1,))
    model = model_of(lambda b, x: b.if_(b.less(x, 0), x, then_branch=through, else_branch=twice), (1,))
    net, out = await compile_split(model), [floats(0), floats(0)]
    for value in (floats(-2), floats(2)):
        await net.run(value, out=out)
        assert out == run_graph(model.graph, [value])


async def test_shapes_may_change_from_round_to_round(open_runtime):
    shapes = (None,), (1,)
    condition = model_of(lambda b, x, count: b.greater(count, 0), *shapes)
    body = model_of(lambda b, x, count: (b.concatenation(x, x, axis=0), b.sub(count, 1)), *shapes)
    model = model_of(lambda b, x, count: b.while_(x, count, condition=condition, body=body)[0], (1,), (1,))
    net = await open_runtime(FakeDevice(level=29)).compile(model)
    assert (await net.run(5, 3))[0].tolist() == [5] * 8


async def test_an_endless_loop_stops_at_its_timeout_without_fallback(compile_split, device):
    net = await compile_split(doubling_until(100))
    with pytest.raises(DeadlineError, match=r"WHILE.*loop timeout of 0.01 s"):
        await net.run(0, loop_timeout=0.01)
    assert len(device.steps) == 1
    assert (await net.run(1, loop_timeout=1000))[0].item() == 128
    assert device.executed[-1].loop_timeout == 15


async def test_an_endless_loop_can_be_cancelled(compile_split, driver):
    execution = (await compile_split(doubling_until(100))).start(0, loop_timeout=15)
    await driver.entered
    execution.cancel()
    with pytest.raises(CancelledError):
        await execution
