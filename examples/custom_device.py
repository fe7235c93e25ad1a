"""A device that gives dense layers and 1x1 convolutions to BLAS: python examples/custom_device.py [MODEL]

It checks the device, and shows what it takes of a float model: say, a MobileNet from github.com/onnx/models.
"""

import sys

import numpy as np

import nnsched
from nnsched.devices import BlockingDevice, BlockingStep, Costs, CpuDevice, Kind, Performance
from nnsched.testing import check_device

RANGES = [(-np.inf, np.inf), (0, np.inf), (-1, 1), (0, 6)]  # Of the fused activations, by NNAPI's code.
PLAIN = dict.fromkeys(["nchw", "pad_left", "pad_right", "pad_top", "pad_bottom"], 0)
PLAIN |= {"stride_w": 1, "stride_h": 1}


class Blas(BlockingDevice):
    costs = Costs({Kind.FLOAT32: Performance(time=0.8)}, launch_seconds=50e-6)

    def __init__(self):
        super().__init__("blas")

    def supports(self, graph):
        return [refusal(graph, operation) for operation in graph.operations]

    def prepare(self, graph, options):
        return Products(self, graph)


def refusal(graph, operation):
    if operation.kind not in ("FULLY_CONNECTED", "CONV_2D") or operation.parameters:
        return "it only multiplies matrices"
    types = graph.types(operation.reads)
    if any(each.kind is not Kind.FLOAT32 for each in types):
        return "it only has float32"
    plain = all(operation.attrs.get(name, value) == value for name, value in PLAIN.items())
    if operation.kind == "CONV_2D" and not (plain and (types[1].shape or ())[1:3] == (1, 1)):
        return "only a plain 1x1 convolution is a product of matrices"
    return None


class Products(BlockingStep):
    def __init__(self, device, graph):
        super().__init__(device)
        self.graph = graph

    def execute(self, request):
        values = {index: tensor.value for index, tensor in enumerate(self.graph.tensors)}
        values.update(zip(self.graph.inputs, (slot.array for slot in request.inputs), strict=True))
        for operation in self.graph.operations:
            request.checkpoint()  # Raises if the run was cancelled or is late.
            data, weights, bias = map(values.get, operation.inputs)
            sums = data.reshape(-1, weights.shape[-1]) @ weights.reshape(len(weights), -1).T
            if operation.kind == "CONV_2D" or operation.attrs.get("keep_dims"):
                sums = sums.reshape(*data.shape[:-1], len(weights))
            limits = RANGES[operation.attrs.get("activation", 0)]
            values[operation.outputs[0]] = np.clip(sums if bias is None else sums + bias, *limits)
        for index, slot in zip(self.graph.outputs, request.outputs, strict=True):
            slot.fill(values[index])


if __name__ == "__main__":
    print("Agrees with the reference on", check_device(Blas()).checked)
    with nnsched.Runtime([Blas(), CpuDevice()]) as runtime:
        for path in sys.argv[1:]:
            steps = runtime.compile_sync(path, placement="android").plan.steps
            print(path, *(f"{step.device.name}:{len(step.graph.operations)}" for step in steps))
