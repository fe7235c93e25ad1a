"""Plain bytes and other libraries' tensors as arguments, and outputs that do not fit."""

import os

import numpy as np
import pytest

from nnsched import (
    BadDataError,
    Error,
    Fence,
    InsufficientSizeError,
    ModelBuilder,
    Region,
    ResultCode,
    SharedMemory,
)
from tests.data import needs
from tests.fakes import FakeDevice, floats, model_of, plus_one

X = floats(1, 2, 3)


def slice_and_sum():
    """The first output is as long as `count` says."""
    b = ModelBuilder()
    x, count = b.input("x", (3,)), b.input("count", (1,), np.int32)
    return b.build(part=b.slice(x, begin=(0,), size=count), next=b.add(x, 1))


@pytest.mark.parametrize(("level", "padding"), [(30, 0), (31, 52)])
async def test_padding_reaches_a_device_from_level_31(open_runtime, level, padding):
    net = await open_runtime(device := FakeDevice(level=level)).compile(plus_one())
    memory = SharedMemory(128)
    memory.view(0, 12).view(np.float32)[:] = X
    (y,) = await net.run(Region(memory.view(0, 64)), out=Region(memory.view(64, 64)))
    request = device.executed[0]
    assert (request.inputs[0].padding, request.outputs[0].padding) == (padding, padding)
    assert np.shares_memory(request.outputs[0].array, y)
    assert memory.view(64, 12).view(np.float32).tolist() == y.tolist() == [2, 3, 4]


@pytest.mark.parametrize("offset", [0, 1])
async def test_start_borrows_a_region_at_any_address(runtime, offset):
    net, ready = await runtime.compile(plus_one((None,))), Fence()
    given, taken = (memoryview(bytearray(20))[offset:] for _ in range(2))
    first = net.start(Region(given, (3,)), out=Region(taken), after=[ready])
    second = net.start(first.outputs[0])
    given[:12] = X.tobytes()
    ready.signal()
    assert ((await first)[0].tolist(), (await second)[0].tolist()) == ([2, 3, 4], [3, 4, 5])
    assert np.shares_memory((await first)[0], taken)
    assert bytes(taken) == (X + 1).tobytes().ljust(len(taken), b"\0")


@pytest.mark.parametrize("count", [0, 2])
async def test_an_output_takes_what_it_needs_of_a_capacity(runtime, count):
    net, room = await runtime.compile(slice_and_sum()), bytearray(b"\xff" * 10)
    result = await net.run(X, count, out={"part": Region(room, (None,))})
    assert result["part"].tolist() == X[:count].tolist()
    assert room == X[:count].tobytes().ljust(10, b"\xff")


@pytest.mark.parametrize(
    ("sizes", "sufficient"), [((11, 12), (False, True)), ((12, 0), (True, False)), ((4, 4), (False, False))]
)
async def test_insufficient_size_tells_every_shape(open_runtime, sizes, sufficient):
    runtime = open_runtime(FakeDevice(figure=0.1), spare := FakeDevice("cpu"))
    net, rooms = await runtime.compile(slice_and_sum(), placement="android"), [*map(bytearray, sizes)]
    execution = net.start(X, 3, out=[*map(Region, rooms)])
    with pytest.raises(InsufficientSizeError, match=r"of shape \[3\] does not fit") as caught:
        await execution
    error = caught.value
    assert (error.code, error.shapes) == (ResultCode.OUTPUT_INSUFFICIENT_SIZE, ((3,), (3,)))
    assert error.sufficient == sufficient == tuple(any(room) for room in rooms)
    assert not spare.executed


async def test_a_plain_array_of_the_wrong_size_learns_the_shapes_too(runtime):
    net = await runtime.compile(slice_and_sum())
    with pytest.raises(InsufficientSizeError) as caught:
        await net.run(X, 2, out={"part": floats(0)})
    assert caught.value.shapes == ((2,), (3,))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.start(Region(bytes(11), (3,))), "does not fit in 11 bytes"),
        (lambda net: net.start(Region(bytes(12))), "needs a whole shape"),
        (lambda net: net.start(Region(bytes(12), (3, 1))), "takes shape"),
        (lambda net: net.start(X, out=Region(bytes(12))), "must be writable"),
        (lambda net: net.start(X, out=Region(bytearray(8), (3,))), "does not fit in 8 bytes"),
        (lambda net: net.start(X, out=Region(bytearray(16), (4,))), r"must have shape \[3\]"),
        (lambda net: net.start(Region(room := bytearray(12), (3,)), out=Region(room)), "overlaps"),
        (lambda net: Region(np.zeros(4)[::2]), "not contiguous"),
        (lambda net: Region(np.array([None])), "Python objects"),
        (lambda net: Region("text"), "cannot be made of this str"),
        (lambda net: Region(bytes(4), (-1,)), "a shape is"),
    ],
)
async def test_a_bad_region_is_refused(runtime, call, message):
    net = await runtime.compile(plus_one((None,)))
    with pytest.raises(BadDataError, match=message):
        call(net)


async def test_a_file_serves_as_memory(runtime, tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(5000) + X.tobytes() + bytes(12))
    descriptor = os.open(path, os.O_RDWR)
    given = SharedMemory.from_fd(descriptor, 12, 5000, writable=False)
    taken = SharedMemory.from_fd(descriptor, 12, 5012)
    with pytest.raises(Error, match="cannot map 13 bytes at offset 5,012") as caught:
        SharedMemory.from_fd(descriptor, 13, 5012)
    os.close(descriptor)
    net = await runtime.compile(plus_one())
    await net.run(Region(given.view(0, 12)), out=Region(taken.view(0, 12)))
    assert path.read_bytes()[5012:] == (X + 1).tobytes()
    assert (caught.value.code, given.view(0, 1).flags.writeable) == (ResultCode.OP_FAILED, False)
    with pytest.raises(Error, match="file descriptor -1"):
        SharedMemory.from_fd(-1, 12)


async def test_a_host_tensor_of_pytorch_is_not_copied(runtime, device):
    needs("torch")
    import torch

    net = await runtime.compile(model_of(lambda b, x: b.add(x, 1)))
    x, y = torch.tensor(X), torch.zeros(3)
    await net.run(x, out=y)
    request = device.executed[0]
    assert [slot.array.ctypes.data for slot in (*request.inputs, *request.outputs)] == [
        x.data_ptr(),
        y.data_ptr(),
    ]
    assert y.tolist() == [2, 3, 4]
    with pytest.raises(BadDataError, match="cannot be shared"):
        await net.run(x.requires_grad_())
