import time

import numpy as np
import pytest

from nnsched import BadDataError, Error, Fence, MemoryPreference, Model, ModelBuilder, ResultCode
from tests.fakes import FakeDevice, floats, model_of, plus_one, three_steps

X = floats(1, 2, 3)


def sum_and_difference():
    b = ModelBuilder("pair")
    x, y = b.input("x", (3,)), b.input("y", (3,))
    return b.build(sum=b.add(x, y), difference=b.sub(x, y))


def quantised():
    b = ModelBuilder()
    return b.build(b.relu(b.input("x", (2,), "uint8", scale=0.5, zero_point=10)))


async def test_inputs_and_results_go_by_position_or_name(runtime):
    net = await runtime.compile(sum_and_difference())
    for result in (await net.run(X, 2 * X), await net.run({"y": 2 * X, "x": X})):
        total, difference = result
        assert (total.tolist(), difference.tolist()) == ([3, 6, 9], [-1, -2, -3])
        assert result["sum"] is result[0] is total
        assert result["difference"] is result[-1]
    assert (net.inputs["y"].shape, net.outputs[1].name, net.outputs[1].dtype) == (
        (3,),
        "difference",
        "float32",
    )
    for key, builtin in (("product", KeyError), (2, IndexError)):
        with pytest.raises(builtin, match="sum") as caught:
            result[key]
        assert isinstance(caught.value, Error)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((X,), {}, r"takes the inputs \['x', 'y'\], but got 1"),
        (({"x": X},), {}, r"\['y'\] are missing"),
        (({"x": X, "y": X, "z": X},), {}, "no input 'z'"),
        ((X, X[:2]), {}, r"'y' takes shape \[3\], not \[2\]"),
        ((X, X.astype(float)), {}, r"'y'.*float64; pass x.astype\(np.float32\)"),
        ((X, X.astype(">f4")), {}, "astype"),
        ((X, [1, 2, 3]), {}, "must be an array, not list"),
        ((X, X.tobytes()), {}, r"pass nnsched.Region\(x\)"),
        ((), {"x": X, "y": X}, "go in one dict"),
        ((X, None), {}, r"operation 0 \(ADD\).*cannot be omitted"),
        ((X, X), {"priority": 5}, "Priority.LOW"),
        ((X, X), {"timeout": "soon"}, "timeout must be a number"),
        ((X, X), {"deadline": float("nan")}, "deadline must be a number"),
        ((X, X), {"deadline": time.time() + 5}, r"not a time.time\(\) one"),
        ((X, X), {"loop_timeout": -1}, "negative"),
        ((X, X), {"after": Fence()}, r"after=\[ready\]"),
        ((X, X), {"timout": 1}, "no option 'timout'"),
        ((X, X), {"out": [X.copy()]}, "for each of"),
        ((X, X), {"out": {"sum": np.zeros(3)}}, "array of float32, not float64"),
        ((X, X), {"out": {"sum": floats(0)}}, r"shape \[3\]"),
        ((X, X), {"out": {"sum": np.zeros(6, np.float32)[::2]}}, "contiguous"),
        ((X, X), {"out": {"sum": X}}, "overlaps"),
        ((X, X), {"out": [X.copy()] * 2}, "overlaps"),
    ],
)
async def test_a_mistake_is_named_before_any_device_sees_it(runtime, device, inputs, options, message):
    net = await runtime.compile(sum_and_difference())
    for call in (net.run_sync, net.start):
        with pytest.raises(BadDataError, match=f"^pair: .*{message}") as caught:
            call(*inputs, **options)
        assert caught.value.code is ResultCode.BAD_DATA
    assert not device.submitted


async def test_a_whole_result_or_a_pending_one_is_no_array(runtime):
    net = await runtime.compile(plus_one())
    execution = net.start(X, after=None)
    for mistake, remedy in (
        (lambda: net.start(execution), r"execution.outputs\[0\]"),
        (lambda: net.start(execution.outputs), "one of its tensors"),
        (lambda: np.asarray(execution.outputs[0]), "await its execution"),
    ):
        with pytest.raises(BadDataError, match=remedy):
            mistake()


async def test_read_only_strided_and_misaligned_arrays_are_accepted(runtime, device):
    net = await runtime.compile(plus_one())
    misaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1)
    for array in (np.frombuffer(X.tobytes(), np.float32), floats(3, 2, 1)[::-1], misaligned):
        assert (await net.run(array))[0].tolist() == (await net.start(array))[0].tolist() == [2, 3, 4]
    assert all(
        each.inputs[0].array.flags.c_contiguous and each.inputs[0].array.flags.aligned
        for each in device.executed
    )


async def test_python_scalars_take_the_inputs_type_if_nothing_is_lost(runtime):
    b = ModelBuilder()
    real, whole = b.input("real", ()), b.input("whole", (1,), "int32")
    net = await runtime.compile(b.build(b.add(real, 1), b.add(whole, 1)))
    assert [each.tolist() for each in await net.run(0.5, 7)] == [1.5, [8]]
    for inputs in ((1, 0.5), (1, 2**40), (1e300, 1), (np.float64(1), 1), (True, 1)):
        with pytest.raises(BadDataError, match="cannot"):
            await net.run(*inputs)


async def test_quantised_tensors_convert_on_request_only(runtime):
    net = await runtime.compile(quantised())
    with pytest.raises(BadDataError, match=r"net.inputs\[0\].quantize\(x\)"):
        await net.run(floats(-1, 2))
    stored = net.inputs[0].quantize([-1, 1000])
    assert (stored.dtype, stored.tolist(), net.inputs[0].scale, net.inputs[0].zero_point) == (
        "uint8",
        [8, 255],
        0.5,
        10,
    )
    real = net.outputs[0].dequantize((await net.run(stored))[0])
    assert (real.dtype, real.tolist()) == ("float32", [0, 122.5])


async def test_a_pending_output_must_suit_the_input(runtime):
    b = ModelBuilder()
    other_scale = await runtime.compile(b.build(b.relu(b.input("x", (2,), "uint8", scale=0.25))))
    pending = (await runtime.compile(quantised())).start(np.zeros(2, np.uint8)).outputs[0]
    with pytest.raises(BadDataError, match=r"scale 0\.25"):
        other_scale.start(pending)
    with pytest.raises(BadDataError, match="pending output of quint8"):
        (await runtime.compile(plus_one((2,)))).start(pending)


async def test_a_later_run_overwrites_a_result_only_as_out(runtime):
    net = await runtime.compile(sum_and_difference())
    first = await net.run(X, X)
    await net.run(X, 5 * X)
    assert first["sum"].tolist() == [2, 4, 6]
    second = await net.run(X, 2 * X, out={"sum": first["sum"]})
    assert second["sum"] is first["sum"]
    assert (first["sum"].tolist(), first["difference"].tolist()) == ([3, 6, 9], [0, 0, 0])


async def test_outputs_that_repeat_an_input_a_constant_or_each_other_are_separate_arrays(runtime):
    net = await runtime.compile(model_of(lambda b, x: (x, y := b.neg(x), y, b.constant([7.0]))))
    result = await net.run(X)
    assert [each.tolist() for each in result] == [[1, 2, 3], [-1, -2, -3], [-1, -2, -3], [7]]
    assert not np.shares_memory(result[0], X)
    assert not np.shares_memory(result[1], result[2])
    identity = await runtime.compile(model_of(lambda b, x: x))
    assert (await identity.run(X))[0].tolist() == [1, 2, 3]


async def test_an_optional_input_may_be_omitted(runtime):
    net = await runtime.compile(
        model_of(lambda b, x, y: b.transpose(x, perm=b.input("p", (2,), "int32")), (1, 2), (1,))
    )
    assert (await net.run(floats(1, 2)[None], None, None))[0].tolist() == [[1], [2]]


async def test_other_shapes_run_along_free_axes_only(open_runtime):
    runtime = open_runtime(FakeDevice("old", 27, figure=0.5), FakeDevice("cpu"))
    model = Model(three_steps((1, 3)).graph, free_axes=(frozenset({0}),))
    net = await runtime.compile(model, shapes={"x": (4, 3)}, placement="android")
    assert (net.inputs[0].shape, net.outputs[0].shape, len(net.plan.steps)) == ((4, 3), (4, 3), 3)
    for rows in (4, 1, 9):
        assert (await net.run(np.tile(X, (rows, 1))))[0].tolist() == [[4, 6, 8]] * rows
    with pytest.raises(BadDataError, match=r"takes shape \[\?, 3\], not \[3\]; add the first axis"):
        await net.run(X)
    for shapes in ([(1, 4)], {"z": (1, 3)}, (1, 3), [(-1, 3)], [(2**40, 3)], [("a", 3)]):
        with pytest.raises(BadDataError):
            await runtime.compile(model, shapes=shapes)


async def test_shapes_that_do_not_go_together_never_reach_a_device(runtime, device):
    net = await runtime.compile(model_of(lambda b, x, y: b.add(x, y), (None,), (None,)))
    with pytest.raises(BadDataError, match=r"operation 0 \(ADD\)"):
        await net.run(X, X[:2])
    assert not device.submitted


async def test_allocate_lays_everything_out_in_one_pool(open_runtime):
    device = FakeDevice(prefers=MemoryPreference(256, 32))
    net = await open_runtime(device).compile(sum_and_difference())
    buffers = net.allocate()
    every = [*buffers.inputs, *buffers.outputs]
    assert [(each.offset, each.capacity) for each in every] == [(0, 32), (256, 32), (512, 32), (768, 32)]
    assert all(each.ctypes.data % 256 == 0 for each in every)
    buffers.inputs["x"][:], buffers.inputs["y"][:] = X, 1
    await net.run(*buffers.inputs, out=buffers.outputs)
    assert buffers.memory.view(512, 12).view(np.float32).tolist() == [2, 3, 4]
    (request,) = device.executed
    assert all(
        slot.array is each for slot, each in zip([*request.inputs, *request.outputs], every, strict=True)
    )
    assert [slot.padding for slot in (*request.inputs, *request.outputs)] == [20] * 4
    assert every[0][:2].capacity is None
    assert (type(every[0] + 1), type(every[0].sum())) == (np.ndarray, np.float32)


async def test_allocate_needs_known_sizes(runtime):
    with pytest.raises(BadDataError, match="shapes="):
        (await runtime.compile(plus_one((None,)))).allocate()
