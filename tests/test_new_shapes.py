"""After `compile`, a model with symbolic extents meets new ones without compiling or packing anything."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import nnsched
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT
from nnsched.devices import CpuDevice, SimulatedDevice
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.simd.kernel import Kernel
from nnsched.ops.tracing import Tracer
from tests.fakes import FakeDevice
from tests.onnx_files import onnx_file
from tests.test_onnx_models import model_of, sentences

LENGTHS = [(1, 2), (1, 3), (1, 7), (1, 11), (2, 1), (3, 21), (1, 49), (5, 64), (1, 300), (24, 5)]
FEEDS = {
    "minilm": lambda: [sentences(*shape) for shape in LENGTHS],
    "minilm_quantized": lambda: [sentences(*shape) for shape in LENGTHS],
    "resnet18": lambda: [[np.zeros((batch, 3, 224, 224), np.float32)] for batch in (2, 3, 7)],
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_new_shape_needs_no_new_kernel_and_no_packing(name):
    model, address = model_of(name), Kernel.function

    def kernels_used():
        return mock.patch.object(Kernel, "function", autospec=True, side_effect=address)

    with nnsched.Runtime([CpuDevice(threads=2)]) as runtime:
        with kernels_used() as at_first:
            net = runtime.compile_sync(model)
        with kernels_used() as later, mock.patch.object(tiles, "pack", side_effect=AssertionError):
            for inputs in FEEDS[name]():
                net.run_sync(*inputs)
    known, needed = ({call.args for call in each.call_args_list} for each in (at_first, later))
    assert needed
    assert not needed - known


def test_each_step_of_a_split_model_is_told_its_likely_shapes():
    b = nnsched.ModelBuilder()
    model = b.build(b.abs(b.concatenation(*[b.input("x", (1, 3))] * 2, axis=1)))
    model = replace(model, graph=replace(model.graph, likely_shapes=(((5, 3),),)))
    with nnsched.Runtime([SimulatedDevice("hidl-1.0"), CpuDevice()]) as runtime:
        steps = runtime.compile_sync(model, placement="android").plan.steps
    assert [step.graph.likely_shapes for step in steps] == [(((5, 3),),), (((5, 6),),)]


COUNTING = """(int64 count, float[1] x) => (y) {
    y = Loop (count, "", x) <body = round (int64 i, bool go, float[1] a) => (on, b) {
        on = Identity (go)
        b = Add (a, one)
    }>
}"""


async def test_a_loop_from_a_file_is_bounded_by_its_run_and_not_by_nnapi_s_timeout():
    model, x = nnsched.load(onnx_file(COUNTING, one=np.float32([1]))), np.float32([0])
    async with nnsched.Runtime([CpuDevice(1)]) as runtime:
        net = await runtime.compile(model)
        assert (await net.run(1000, x))[0].tolist() == [1000]
        with pytest.raises(nnsched.DeadlineError, match="missed its deadline"):
            await net.run(2**62, x, timeout=DEFAULT_LOOP_TIMEOUT + 0.1)
        with pytest.raises(nnsched.DeadlineError, match="loop"):
            await net.run(2**62, x, loop_timeout=0.01)


async def test_a_model_split_over_two_devices_walks_its_graph_for_no_new_shape():
    file = onnx_file("(float[N, 3] x) => (y) { a = Abs (x) b = Concat <axis = 0> (a, x) y = Neg (b) }")
    async with nnsched.Runtime(
        [FakeDevice("abs", takes=lambda operation: operation.kind == "ABS", figure=0.1), CpuDevice(1)]
    ) as runtime:
        net = await runtime.compile(file, placement="android")
        assert len(net.plan.steps) == 2
        with mock.patch.object(Tracer, "inputs") as walks:
            for length in range(2, 200):
                x = np.full((length, 3), -2, np.float32)
                assert (await net.run(x))[0][:, 0].tolist() == [-2] * length + [2] * length
        assert walks.call_count == 0
