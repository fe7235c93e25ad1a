"""Memory that stays on a device: between runs, between steps, and on its way to and from other libraries."""

import itertools
import random
import threading

import numpy as np
import pytest

from nnsched import (
    BadDataError,
    BadStateError,
    CancelledError,
    Error,
    Fence,
    InsufficientSizeError,
    Memory,
    ModelBuilder,
    Region,
    ResultCode,
    SharedMemory,
    copy_memory,
)
from nnsched.devices import CpuDevice, Faults, SimulatedDevice
from tests.fakes import (
    PATIENCE,
    FakeDevice,
    Foreign,
    KeepingDevice,
    doubling_until,
    floats,
    model_of,
    plus_one,
)

X = floats(1, 2, 3)


def filled(*roles, values=X):
    copy_memory(values, memory := Memory(*roles))
    return memory


def held(memory):
    return np.array(memory).tolist()


@pytest.fixture
def gpu():
    return KeepingDevice(takes={"ADD", "MUL", "SLICE"})


@pytest.fixture
def compile_on_both(open_runtime, gpu, device):
    runtime = open_runtime(gpu, device)
    return lambda model, **options: runtime.compile_sync(model, placement="android", **options)


@pytest.mark.parametrize(("profile", "moved"), [("hidl-1.2", 4 * 24), ("hidl-1.3", 0), ("aidl-4", 0)])
async def test_from_level_30_memory_saves_a_simulated_device_its_transfers(open_runtime, profile, moved):
    runtime = open_runtime(npu := SimulatedDevice(profile), CpuDevice())
    net = await runtime.compile(plus_one(), placement="android")
    a, b = filled(*net.inputs, *net.outputs), Memory(*net.inputs, *net.outputs)
    assert a.device is (None if moved else npu)
    before, last = npu.transferred_bytes, []
    for _ in range(4):
        last, a, b = [net.start(a, out=b, after=last)], b, a
    assert (await last[0])[0] is a
    assert (npu.transferred_bytes - before, held(a)) == (moved, [5, 6, 7])


async def test_where_memory_goes(compile_on_both, gpu):
    here, there = compile_on_both(plus_one()), compile_on_both(model_of(lambda b, x: b.abs(x)))
    assert Memory(*here.inputs, *here.outputs).device is gpu
    between = Memory(*here.outputs, *there.inputs)
    assert between.device is None
    await here.run(-X, out=between)
    assert (await there.run(between))[0].tolist() == [0, 1, 2]
    chosen, unsized = compile_on_both(plus_one(), devices=[gpu]), compile_on_both(plus_one((None,)))
    assert Memory(*chosen.inputs).device is Memory(*unsized.inputs).device is gpu
    gpu.fails = {"allocate"}
    assert Memory(*here.inputs).device is Memory(*unsized.inputs, shape=(2,)).device is None
    for net, message in ((chosen, "devices were chosen"), (unsized, "needs a known shape")):
        with pytest.raises(Error, match=f"{message}.*allocate broke") as caught:
            Memory(*net.inputs)
        assert caught.value.code is ResultCode.OP_FAILED


async def test_roles_must_agree_and_be_declared(compile_on_both):
    net, longer = compile_on_both(plus_one()), compile_on_both(plus_one((4,)))
    b = ModelBuilder()
    whole = compile_on_both(b.build(b.add(b.input("x", (3,), np.int32), 1)))
    memory = filled(*net.inputs, *net.outputs)
    for call, message in [
        (Memory, "at least one role"),
        (lambda: Memory("x"), "at least one role"),
        (lambda: Memory(*net.inputs, *net.inputs), "twice"),
        (lambda: Memory(*net.inputs, *longer.inputs), r"cannot have shape \[3\]"),
        (lambda: Memory(*net.inputs, shape=(3, 1)), "cannot have shape"),
        (lambda: Memory(*net.inputs, *whole.inputs), "differ in type"),
        (lambda: net.start(filled(*net.outputs)), "as a role"),
        (lambda: net.start(X, out=Memory(*net.inputs)), "as a role"),
        (lambda: compile_on_both(plus_one()).start(memory), "as a role"),
        (lambda: net.start(Region(memory, (2,))), "cannot have shape"),
        (lambda: net.start(memory, out=memory), "overlaps"),
    ]:
        with pytest.raises(BadDataError, match=message):
            call()


async def test_only_success_leaves_memory_initialised(compile_on_both, gpu):
    net = compile_on_both(plus_one(), devices=[gpu])
    source, target = Memory(*net.inputs), filled(*net.outputs)
    with pytest.raises(Error, match="is uninitialised") as caught:
        net.start(source, out=target)
    assert (caught.value.code, target.initialized) == (ResultCode.OP_FAILED, False)
    with pytest.raises(BadStateError, match="uninitialised"):
        np.array(target)
    early, late = Fence(), Fence()
    too_soon, in_time = net.start(source, after=[early]), net.start(source, out=target, after=[late])
    early.signal(), copy_memory(X, source), late.signal()
    with pytest.raises(Error, match="is uninitialised"):
        await too_soon
    assert held((await in_time)[0]) == [2, 3, 4]
    for fails, options in (({"run"}, {}), (set(), {"timeout": -1})):
        copy_memory(X, target)
        gpu.fails = fails
        with pytest.raises(Error):
            await net.run(source, out=target, **options)
        assert not target.initialized


async def test_memory_of_unknown_shape_takes_that_of_each_result(compile_on_both):
    b = ModelBuilder()
    cut = compile_on_both(b.build(b.slice(b.input("x", (3,)), begin=(0,), size=b.input("n", (1,), np.int32))))
    net = compile_on_both(plus_one((None,)))
    part, total = Memory(*cut.outputs, *net.inputs), Memory(*net.outputs)
    for count in (2, 3, 1):
        first = cut.start(X, count, out=part, after=[ready := Fence()])
        second = net.start(part, out=total, after=[first])
        ready.signal()
        await second
        assert (part.shape, held(total)) == ((count,), [2, 3, 4][:count])
    with pytest.raises(Error, match=r"holds shape \[1\], not \[2\]") as caught:
        await net.run(Region(part, (2,)))
    assert caught.value.code is ResultCode.OP_FAILED


async def test_copies(compile_on_both):
    net, unsized = compile_on_both(plus_one()), compile_on_both(plus_one((None,)))
    first, second, fixed, free, array = (
        SharedMemory(12),
        SharedMemory(12),
        Memory(*net.inputs),
        Memory(*unsized.inputs),
        X * 0,
    )
    chain = [X, first, fixed, free, second, SharedMemory(12), array]
    for source, destination in itertools.pairwise(chain):
        copy_memory(source, destination)
    assert (array.tolist(), free.shape) == ([1, 2, 3], (3,))
    for source, message in [
        (SharedMemory(16), "16 bytes"),
        (X[:2], "differ"),
        (np.int32([1, 2, 3]), "differ"),
        (Memory(*net.inputs), "uninitialised"),
    ]:
        for destination in (filled(*net.inputs), array):
            with pytest.raises(BadDataError, match=message):
                copy_memory(source, destination)
            assert not getattr(destination, "initialized", False)
    with pytest.raises(BadDataError, match="uninitialised"):
        copy_memory(empty := Memory(*net.inputs), empty)
    with pytest.raises(BadDataError, match="do not tell the shape"):
        copy_memory(first, Memory(*unsized.inputs))
    with pytest.raises(Error) as caught:
        copy_memory(fixed, SharedMemory.from_fd(first.fileno(), 12, writable=False))
    assert caught.value.code is ResultCode.UNMAPPABLE


async def test_a_stand_in_gets_device_memory_by_way_of_the_host_and_off_the_loop(compile_on_both, gpu):
    net = compile_on_both(plus_one())
    source, target = filled(*net.inputs), Memory(*net.outputs)
    gpu.fails = {"run"}
    for _ in range(2):
        assert (await net.run(source, out=target)).fallbacks
    assert len(gpu.reads) == 2
    assert threading.current_thread() not in gpu.reads
    assert held(target) == [2, 3, 4]


async def test_memory_dies_with_its_device_and_harms_no_other_run(open_runtime):
    net = await open_runtime(npu := SimulatedDevice("aidl-1"), CpuDevice()).compile(
        plus_one(), placement="android"
    )
    memory = filled(*net.inputs)
    npu.faults = Faults(die=True)
    with pytest.raises(Error, match="was lost") as caught:
        await net.run(memory)
    assert caught.value.code is ResultCode.DEAD_OBJECT
    assert (await net.run(X))[0].tolist() == [2, 3, 4]


async def test_interpreted_control_flow_reads_and_writes_device_memory(open_runtime):
    runtime = open_runtime(gpu := KeepingDevice(takes={"LESS", "MUL", "ADD"}), FakeDevice("cpu"))
    net, after = (
        runtime.compile_sync(each, placement="android") for each in (doubling_until(20), plus_one((1,)))
    )
    source, target = filled(*net.inputs, values=floats(3)), Memory(*net.outputs, *after.inputs)
    await net.run(source, out=target)
    assert source.device is target.device is gpu
    assert (await after.run(target))[0].tolist() == [25]


def where(slots):
    return sorted((slot.array is not None, slot.buffer is not None) for slot in slots)


async def test_a_temporary_stays_with_a_device_that_reads_it_again(compile_on_both, gpu):
    def skip(b, x):
        both = b.mul(own := b.add(x, 1), -2)
        return b.add(b.add(b.abs(both), both), own)

    net = compile_on_both(model_of(skip))
    assert (await net.run(X))[0].tolist() == [2, 3, 4]
    first, last = gpu.executed
    assert where(first.outputs) == [(False, True), (True, True)]
    assert where(last.inputs) == [(False, True), (True, False), (True, True)]
    assert not gpu.reads


async def test_a_pending_output_is_read_where_it_was_written(compile_on_both, gpu):
    net, other = compile_on_both(plus_one()), compile_on_both(model_of(lambda b, x: b.abs(x)))
    first = net.start(X, after=[ready := Fence()])
    second, third = net.start(first.outputs[0]), other.start(first.outputs[0])
    ready.signal()
    assert [(await each)[0].tolist() for each in (first, second, third)] == [[2, 3, 4], [3, 4, 5], [2, 3, 4]]
    assert gpu.executed[1].inputs[0].on(gpu) is gpu.executed[0].outputs[0].on(gpu) is not None
    (await first)[0][:] = 0
    assert (await net.run(first.outputs[0]))[0].tolist() == [1, 1, 1]


async def test_a_foreign_tensor_and_memory_pass_without_a_copy(compile_on_both, gpu):
    net, other = compile_on_both(plus_one()), compile_on_both(model_of(lambda b, x: b.abs(x)))
    x, y, memory = Foreign(X), Foreign(X * 0), Memory(*net.outputs)
    assert (await net.run(x, out=y))[0] is y
    await net.run(y, out=memory)
    assert np.shares_memory(np.from_dlpack(memory), gpu.executed[1].outputs[0].buffer.array)
    assert (np.from_dlpack(memory).tolist(), gpu.reads) == ([3, 4, 5], [])
    for call, message in [
        (lambda: other.start(x), "on none of the devices"),
        (lambda: net.start(Foreign(np.int32([1, 2, 3]))), "cannot be of int32"),
        (lambda: net.start(Foreign(X[:2])), "takes shape"),
        (lambda: net.start(x, out=Foreign(X[:])), "overlaps"),
        (lambda: net.burst({net.outputs[0].name: "x"}).run_sync(out=y), "a carried output"),
    ]:
        with pytest.raises(BadDataError, match=message):
            call()


@pytest.mark.parametrize("seed", range(40))
async def test_results_do_not_depend_on_where_tensors_lie_or_on_which_device_fails(open_runtime, seed):
    rng, b = random.Random(seed), ModelBuilder()
    values = [(b.input("x", (3,)), X)]
    for _ in range(8):
        (p, first), (q, second) = rng.choices(values, k=2)
        name, function = rng.choice([("add", np.add), ("sub", np.subtract), ("maximum", np.maximum)])
        values.append((getattr(b, name)(p, q), function(first, second)))
    wanted = [values[-1], *rng.choices(values, k=2)]
    gpus = [
        KeepingDevice(name, rng.choice([29, 30, 31]), takes={kind})
        for name, kind in (("a", "ADD"), ("b", "SUB"))
    ]
    runtime = open_runtime(*gpus, FakeDevice("cpu"))
    net = await runtime.compile(b.build(*(value for value, _ in wanted)), placement="android")
    follower = await runtime.compile(plus_one(), placement="android")
    x = rng.choice([X, filled(*net.inputs)])
    out = [rng.choice([None, Memory(info)]) for info in net.outputs]
    for fails in (set(), {"run"}, set()):
        rng.choice(gpus).fails = fails
        first = net.start(x, out=out, after=[ready := Fence()])
        followers = [follower.start(each) for each in first.outputs]
        ready.signal()
        assert list(map(held, await first)) == [array.tolist() for _, array in wanted]
        assert [(await each)[0].tolist() for each in followers] == [
            (array + 1).tolist() for _, array in wanted
        ]


async def test_runs_that_may_be_merged_take_device_memory_and_bytes(compile_on_both, gpu):
    net = compile_on_both(plus_one((None, 3)), shapes=[(1, 3)], max_batch=4)
    ready, rows = Fence(), [X[None] * at for at in range(12)]
    runs = [
        net.start(
            filled(*net.inputs, values=row) if at % 4 == 0 else row,
            out=[None, Memory(*net.outputs), Region(bytearray(13))][at % 3],
            after=[ready],
        )
        for at, row in enumerate(rows)
    ]
    gpu.go.clear(), ready.signal(), gpu.go.set()
    assert [held((await run)[0]) for run in runs] == [(row + 1).tolist() for row in rows]
    assert max(request.inputs[0].shape[0] for request in gpu.executed[-6:]) > 1


async def test_a_device_that_stops_being_prompt_works_on_copies_of_its_memory(compile_on_both, gpu):
    net = compile_on_both(plus_one())
    source, target = filled(*net.inputs), Memory(*net.outputs)
    gpu.stops_promptly = False
    await net.run(source, out=target)
    assert held(target) == [2, 3, 4]
    assert where([*gpu.executed[0].inputs, *gpu.executed[0].outputs]) == [(True, False)] * 2
    assert Memory(*net.inputs).device is None


async def test_cancelling_a_transfer_waits_for_it(compile_on_both, gpu):
    net = compile_on_both(plus_one())
    source, reading, go = filled(*net.inputs), Fence(), threading.Event()
    gpu.fails, source._slot.buffer.read = {"run"}, lambda _: (reading.signal(), go.wait(PATIENCE))
    execution = net.start(source, out=(target := filled(*net.outputs)))
    await reading
    execution.cancel()
    assert not execution.done()
    go.set()
    with pytest.raises(CancelledError):
        await execution
    assert not target.initialized


async def test_a_temporary_that_dies_with_its_device_fails_one_run_only(compile_on_both, gpu):
    def die(*_):
        raise Error("it died", ResultCode.DEAD_OBJECT)

    net = compile_on_both(model_of(lambda b, x: b.add(b.abs(b.mul(own := b.add(x, 1), -1)), own)))
    allocate = gpu.allocate

    def doomed(type_):
        (buffer := allocate(type_)).read = die
        return buffer

    gpu.allocate = doomed
    for step in gpu.steps:
        if len(step.graph.operations) == 1:
            step.execute = die
    with pytest.raises(Error, match="it died"):
        await net.run(X)
    result = await net.run(X)
    assert (result[0].tolist(), bool(result.fallbacks)) == ([4, 6, 8], True)


async def test_a_short_output_beside_one_on_a_device_tells_both_shapes(open_runtime):
    net = await open_runtime(KeepingDevice()).compile(model_of(lambda b, x: (b.neg(x), b.abs(x))))
    with pytest.raises(InsufficientSizeError) as caught:
        await net.run(floats(1, 2, 3), out=[Memory(net.outputs[0]), Region(bytearray(8))])
    assert (caught.value.shapes, caught.value.sufficient) == (((3,), (3,)), (True, False))
