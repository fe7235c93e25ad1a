"""A graph as the PyTorch calls that one would write for it, with its weights. Images are channels-last."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from nnsched.graph.graph import Graph, Operation
from nnsched.ops.calls import call_of
from nnsched.ops.families.convolution import filter_by_output, geometry
from nnsched.ops.families.padding import paddings
from nnsched.ops.families.pooling import pool_sweeps
from nnsched.ops.numeric import activation_range
from nnsched.ops.signature import Call

Function = Callable[..., torch.Tensor]


def _convolution(call: Call, filter_: torch.Tensor) -> Function:
    shape, sweeps = geometry(call), (geometry(call).across, geometry(call).down)
    weight = filter_.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
    # The padding that PyTorch's convolution cannot do itself, since it is at one end only.
    extra = [max(0, (s.target - 1) * s.stride + s.taps - s.source - 2 * s.before) for s in sweeps]
    strides, margins = (sweeps[1].stride, sweeps[0].stride), (sweeps[1].before, sweeps[0].before)

    def run(x: torch.Tensor, _: object, bias: torch.Tensor) -> torch.Tensor:
        x = F.pad(x, (0, 0, 0, extra[0], 0, extra[1])) if any(extra) else x
        return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, strides, margins, 1, shape.groups).permute(
            0, 2, 3, 1
        )

    return run


def _attention(call: Call, *operands: torch.Tensor) -> torch.Tensor:
    split = [each.unflatten(2, (call["heads"], -1)).transpose(1, 2) for each in operands[:3]]
    return (
        F.scaled_dot_product_attention(*split, *operands[3:], scale=call["scale"]).transpose(1, 2).flatten(2)
    )


def _function(graph: Graph, operation: Operation, tensor: Function) -> Function:
    call = call_of(graph, operation)
    shape = call.output.extents
    match operation.kind:
        case "CONV_2D" | "DEPTHWISE_CONV_2D":
            return _convolution(call, tensor(filter_by_output(call, graph.tensors[operation.reads[1]].value)))
        case "FULLY_CONNECTED":
            return lambda x, weights, bias: F.linear(x.reshape(*shape[:-1], -1), weights, bias)
        case "AVERAGE_POOL_2D" if all(each.target == 1 for each in pool_sweeps(call)):
            return lambda x: x.mean((1, 2), keepdim=True)
        case "MEAN":
            return lambda x: x.mean(call["axes"]).reshape(shape)
        case "PAD":
            return partial(F.pad, pad=[amount for pair in reversed(paddings(call)) for amount in pair])
        case "RESHAPE":
            return lambda x: x.reshape(shape)
        case "GATHER":
            return lambda table, rows: F.embedding(rows, table)
        case "LAYER_NORMALIZATION":
            return lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias, call["epsilon"])
        case "ATTENTION":
            return partial(_attention, call)
    return {"ADD": torch.add, "GELU": F.gelu, "SOFTMAX": partial(F.softmax, dim=-1)}[operation.kind]


def in_torch(graph: Graph, device: str) -> Function:
    """For a graph with one output and known shapes. A relaxed one is computed in float16."""
    dtype = torch.float16 if graph.relaxed else torch.float32

    def cast(value: torch.Tensor) -> torch.Tensor:
        return value.to(dtype) if value.is_floating_point() else value

    def tensor(array: np.ndarray) -> torch.Tensor:
        return cast(torch.tensor(array, device=device))

    constants = {at: tensor(each.value) for at, each in enumerate(graph.tensors) if each.value is not None}
    steps = [
        (_function(graph, each, tensor), each.reads, each.outputs[0], activation_range(call_of(graph, each)))
        for each in graph.operations
    ]

    @torch.inference_mode()
    def run(*inputs: torch.Tensor) -> torch.Tensor:
        values = constants | dict(zip(graph.inputs, map(cast, inputs), strict=True))
        for function, reads, result, (low, high) in steps:
            values[result] = function(*[values[index] for index in reads])
            if low > -np.inf:
                values[result].clamp_(low, high)
        return values[graph.outputs[0]].float()

    return run


def eager(function: Function, inputs: list[np.ndarray], device: str) -> Callable[[], np.ndarray]:
    return lambda: function(*[torch.from_numpy(each).to(device) for each in inputs]).cpu().numpy()


def replayed(function: Function, inputs: list[np.ndarray]) -> Callable[[], np.ndarray]:
    fixed, graph, side = (
        [torch.from_numpy(each).cuda() for each in inputs],
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function(*fixed)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function(*fixed)

    def run() -> np.ndarray:
        for place, each in zip(fixed, inputs, strict=True):
            place.copy_(torch.from_numpy(each), non_blocking=True)
        graph.replay()
        return result.cpu().numpy()

    return run
