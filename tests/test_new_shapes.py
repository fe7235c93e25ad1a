"""After `compile`, a model with symbolic extents meets new ones without compiling or packing anything."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import nnsched
from nnsched.devices import CpuDevice, SimulatedDevice
from nnsched.kernels.cpu.layers import tiles
from nnsched.kernels.simd.kernel import Kernel
from tests.test_onnx_models import model_of, sentences

LENGTHS = [(1, 2), (1, 3), (1, 7), (1, 11), (2, 1), (3, 21), (1, 49), (5, 64), (1, 300), (24, 5)]
FEEDS = {
    "minilm": lambda: [sentences(*shape) for shape in LENGTHS],
    "minilm_quantized": lambda: [sentences(*shape) for shape in LENGTHS],
    "resnet18": lambda: [[np.zeros((batch, 3, 224, 224), np.float32)] for batch in (2, 3, 7)],
}


@pytest.mark.parametrize("name", FEEDS)
def test_a_new_shape_needs_no_new_kernel_and_no_packing(name):
    model, address = model_of(name), Kernel.address

    def kernels_used():
        return mock.patch.object(Kernel, "address", autospec=True, side_effect=address)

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
