"""Small models that between them reach every kernel. `python -m` runs them, for the simulator's process."""

import sys
from contextlib import closing
from unittest import mock

import numpy as np

from nnsched import ModelBuilder
from nnsched.devices import Capability
from nnsched.ops.reference import run_operation
from nnsched.testing.trial import difference, rounding, run_on


class Sample:
    """A builder that makes up its inputs and weights. `kind` is "float32", "relaxed", "uint8" and so on."""

    def __init__(self, kind):
        self.b, self.rng = ModelBuilder(relaxed=kind == "relaxed"), np.random.default_rng(0)
        self.dtype, self.inputs = np.dtype(kind.replace("relaxed", "float32")), []
        self.zero = 3 + 128 * (self.dtype.kind == "u")
        self.coding = {} if self.dtype.kind == "f" else {"scale": 1 / 32, "zero_point": self.zero}

    def given(self, array, **coding):
        self.inputs.append(array)
        return self.b.input(f"x{len(self.inputs)}", array.shape, array.dtype.name, **coding)

    def input(self, *shape):
        values = self.rng.uniform(-2, 2, shape)
        return self.given(
            (values * 32 + self.zero if self.coding else values).astype(self.dtype), **self.coding
        )

    def weights(self, *shape, channels):
        gain = np.sqrt(channels / np.prod(shape))
        coding = {"scale": gain / 100, "zero_point": 125 * (self.dtype.kind == "u")} if self.coding else {}
        filter_ = self.b.constant(self.rng.uniform(-gain, gain, shape), self.dtype.name, **coding)
        bias_type = {"dtype": "int32", "scale": gain / 3200} if self.coding else {"dtype": self.dtype.name}
        return filter_, self.b.constant(self.rng.uniform(-1, 1, channels), **bias_type)


def convolution(s):
    x = s.input(1, 5, 4, 3)
    return s.b.conv_2d(x, *s.weights(6, 3, 3, 3, channels=6), padding=1, stride_h=2, activation=3, **s.coding)


def residual(s):
    x = s.input(1, 3, 3, 16)
    return s.b.add(s.b.conv_2d(x, *s.weights(16, 1, 1, 16, channels=16), **s.coding), x, **s.coding)


def dense(s, rows=3, depth=200, columns=9):
    return s.b.fully_connected(s.input(rows, depth), *s.weights(columns, depth, channels=columns), **s.coding)


def matmul(s):
    return s.b.batch_matmul(s.input(1, 3, 5), s.input(2, 5, 4), **s.coding)


def depthwise(s):
    sums = s.b.depthwise_conv_2d(
        s.input(1, 4, 5, 8), *s.weights(1, 3, 3, 8, channels=8), padding=1, **s.coding
    )
    return s.b.hard_swish(sums, **s.coding)


def pooling(s):
    return s.b.average_pool_2d(s.input(1, 5, 5, 6), filter_w=3, filter_h=2, stride_w=2, padding=1)


def resizing(s):
    return s.b.resize_bilinear(s.input(1, 3, 4, 5), height=5, width=3)


def arithmetic(s):
    return s.b.mul(s.input(2, 3, 5), s.input(3, 1), activation=1, **s.coding)


def softmax(s):
    return s.b.softmax(s.input(3, 133))


def mean(s):
    return s.b.mean(s.input(2, 21, 3), axes=(1,))


def movement(s):
    return s.b.pad(s.b.transpose(s.input(2, 3, 5), perm=(2, 0, 1)), paddings=((1, 0), (0, 0), (0, 2)))


def gathering(s):
    return s.b.gather(s.input(2, 4, 5), s.given(np.array([3, 0, 3], np.int32)), axis=1)


def layer_normalization(s):
    return s.b.layer_normalization(s.input(3, 10), s.input(10), s.input(10))


def gated(s):
    x, weights = s.input(3, 6), s.rng.standard_normal((2, 5, 6), np.float32)
    gate, up = (s.b.fully_connected(x, each, each[:, 0]) for each in weights)
    return s.b.mul(s.b.gelu(gate), up)


def append_rows(s):
    return s.b.append_rows(s.input(2, 2, 3, 4), s.input(2, 2, 2, 4), s.given(np.int32([3, 1])), length=5)


def rms_normalization(s):
    return s.b.rms_normalization(s.input(3, 10), s.input(10))


def rotary_embedding(s):
    turned = s.b.rotary_embedding(s.input(1, 3, 6), s.input(2, 1, 4), s.input(2, 1, 4))
    return s.b.rotary_embedding(turned, s.input(3, 6), s.input(3, 6), interleaved=True)


def attention(s, queries=3, keys=5, depth=6, value_depth=4, causal=False):
    mask = np.where(s.rng.random((queries, keys)) < 0.3, -np.inf, s.rng.random((queries, keys)))
    mask[1] = -np.inf
    operands = s.input(1, queries, 2 * depth), s.input(1, keys, 2 * depth), s.input(1, keys, 2 * value_depth)
    return s.b.attention(*operands, s.given(mask.astype(s.dtype)), heads=2, scale=0.4, causal=causal)


_IN_8_BITS = residual, depthwise, pooling, resizing, arithmetic, softmax, mean, movement, gathering, matmul
SAMPLES = [
    *((make, kind) for make in (convolution, dense) for kind in ("float32", "relaxed", "uint8", "int8")),
    *((make, kind) for make in _IN_8_BITS for kind in ("float32", "uint8")),
    (layer_normalization, "float16"),
    (gated, "float32"),
    (append_rows, "float32"),
    (rms_normalization, "float16"),
    (rotary_embedding, "float32"),
    (attention, "float32"),
]


def check(device, make, kind, **sizes):
    sample = Sample(kind)
    graph = sample.b.build(make(sample, **sizes)).graph
    assert not any(device.supports(graph))
    values = dict(zip(graph.inputs, sample.inputs, strict=True))
    for operation in graph.operations:
        values.update(zip(operation.outputs, run_operation(graph, operation, values), strict=True))
    device.open()
    # Tensors that are live together then lie in different allocations, where a stray access shows.
    apart = mock.patch.object(device, "capabilities", device.capabilities & ~Capability.MULTI_AXIS_PACKING)
    with closing(device), apart:
        ((index, result),) = run_on(device, graph, graph.operations, values, 300).items()
    assert np.ptp(values[index]) > 0
    complaint = difference(result, values[index], rounding(graph, index, values[index]))
    assert complaint is None, f"{make.__name__} in {kind}: {complaint}"


if __name__ == "__main__":
    from numba import cuda

    from tests.cuda.double import emulated

    assert "simulator" in cuda.jit.__module__
    sys.setswitchinterval(1e-4)  # The simulator's manager polls, and would keep the GIL from its threads.
    with emulated() as (device, gpu):
        for make, kind in SAMPLES:
            check(device, make, kind)
    print(*{kernel.name for kernel in gpu.kernels})
