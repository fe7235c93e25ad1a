"""Random chains of layers and movements give the same results after every pass."""

import math
import random

import numpy as np
import pytest

from tests.onnx_files import agreeing, noise, onnx_file


class Chain:
    """Each step reads the latest value, and some also an earlier one."""

    def __init__(self, rng, shape):
        self.rng, self.lines, self.weights, self.values = rng, [], {}, [("x", shape)]

    @property
    def shape(self):
        return self.values[-1][1]

    def axis(self):
        return self.rng.randrange(len(self.shape))

    def named(self, operand):
        if isinstance(operand, str):
            return operand
        self.weights[name := f"w{len(self.weights)}"] = operand
        return name

    def add(self, kind, *operands, shape=None, **attrs):
        inputs = ", ".join([self.values[-1][0], *map(self.named, operands)])
        listed = f"<{', '.join(f'{key} = {value}' for key, value in attrs.items())}>" if attrs else ""
        self.lines.append(f"v{len(self.values)} = {kind} {listed} ({inputs})")
        self.values.append((f"v{len(self.values)}", tuple(shape or self.shape)))

    def with_extent(self, axis, extent):
        return (*self.shape[:axis], extent, *self.shape[axis + 1 :])


def transpose(chain):
    order = chain.rng.sample(range(len(chain.shape)), len(chain.shape))
    chain.add("Transpose", perm=order, shape=[chain.shape[axis] for axis in order])


def reshape(chain):
    rng, (kept, rest) = chain.rng, np.split(chain.shape, [chain.axis()])
    left, extents = math.prod(rest), []
    for _ in range(rng.randint(max(0, 1 - len(kept)), 3 - min(len(kept), 3))):
        extents.append(rng.choice([each for each in range(1, 7) if left % each == 0]))
        left //= extents[-1]
    extents.insert(at := rng.randint(0, len(extents)), left)
    target = [0] * len(kept) + [-1 if axis == at else each for axis, each in enumerate(extents)]
    chain.add("Reshape", target, shape=[*kept.tolist(), *map(int, extents)])


def arithmetic(chain):
    extents = [chain.rng.choice((1, 1, each)) for each in chain.shape[chain.axis() :]]
    chain.add(chain.rng.choice(("Add", "Sub", "Mul", "Div")), noise(*extents) + 2)


def join(chain):
    other = chain.rng.choice([name for name, shape in chain.values if shape == chain.shape])
    if chain.rng.random() < 0.3:
        chain.add(
            "Concat", other, axis=(axis := chain.axis()), shape=chain.with_extent(axis, 2 * chain.shape[axis])
        )
    else:
        chain.add(chain.rng.choice(("Add", "Max")), other)


def activate(chain):
    chain.add(chain.rng.choice(("Relu", "Tanh", "HardSwish")))


def softmax(chain):
    chain.add("Softmax", axis=chain.axis())


def reduce(chain):
    axis, keep = chain.axis(), int(len(chain.shape) < 3 or chain.rng.random() < 0.5)
    shape = [*chain.shape[:axis], *[1] * keep, *chain.shape[axis + 1 :]]
    chain.add(chain.rng.choice(("ReduceMean", "ReduceMax")), axes=[axis], keepdims=keep, shape=shape)


def cut(chain):
    axis, (start, step) = chain.axis(), chain.rng.choice(((0, 2), (-2, 1), (-1, -1)))
    extent = len(range(chain.shape[axis])[start::step])
    chain.add("Slice", [start], [2**61 * step], [axis], [step], shape=chain.with_extent(axis, extent))


def pad(chain):
    axis, pads = chain.axis(), np.zeros((2, len(chain.shape)), np.int64)
    pads[:, axis] = 1, chain.rng.randrange(2)
    chain.add("Pad", pads.ravel(), shape=chain.with_extent(axis, chain.shape[axis] + int(pads.sum())))


def dense(chain):
    chain.add("MatMul", noise(chain.shape[-1], 4), shape=(*chain.shape[:-1], 4))


def normalize(chain):
    axis = chain.axis()
    chain.add("LayerNormalization", noise(*chain.shape[axis:]), axis=axis, epsilon=0.5)


def convolve(chain):
    if (sides := len(chain.shape) - 2) > 0:
        channels, groups = chain.rng.choice(((4, 1), (chain.shape[1], chain.shape[1])))
        weights, shape = (
            noise(channels, chain.shape[1] // groups, *[2] * sides),
            chain.with_extent(1, channels),
        )
        chain.add("Conv", weights, pads=[1] * sides + [0] * sides, group=groups, shape=shape)


MOVING = (transpose, reshape, arithmetic, convolve)
STEPS = (*MOVING, *MOVING, join, activate, softmax, reduce, cut, pad, dense, normalize)


@pytest.mark.parametrize("seeds", np.split(np.arange(200), 4), ids=lambda seeds: f"from {seeds[0]}")
def test_a_random_chain_agrees_with_onnx_runtime(seeds):
    for seed in seeds.tolist():
        rng = random.Random(seed)
        shape = tuple(rng.choice((1, 2, 3, 4, 6)) for _ in range(rng.randint(2, 4)))
        chain = Chain(rng, shape)
        for _ in range(rng.randint(3, 10)):
            rng.choice(STEPS)(chain)
        extents = ", ".join(rng.choice((f"n{axis}", str(each), str(each))) for axis, each in enumerate(shape))
        outputs = ", ".join(dict.fromkeys((chain.values[-1][0], rng.choice(chain.values)[0])))
        text = f"(float[{extents}] x) => ({outputs}) {{ {' '.join(chain.lines)} }}"
        print(seed, text)
        agreeing(onnx_file(text, **chain.weights), [noise(*shape)])
