"""Random graphs, lowered once with open axes, agree with the reference at many extents."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from nnsched import BadDataError, ModelBuilder
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.program import Program
from nnsched.memory.packing import strategy_for
from nnsched.ops.reference import run_graph
from tests.kernels.guarded import assert_agreement, guarded_hooks, random_values
from tests.kernels.test_control import function
from tests.kernels.test_layers import LANES, WINDOWS, Layers

SEEDS = int(os.environ.get("NNSCHED_SEEDS", "12"))
STORED, LIKELY = (1, 12, 12), (2, 24, 30)
EXTENTS = [1, 2, 3, 5, 6, 7, 8, 9, LANES - 1, LANES + 1, 2 * LANES, 2 * LANES + 1, 25, 49]
CHANNELS = 2 * LANES


def extents(net, x, *axes):
    """A shape at run time. An axis of x is a string, so that a number can stand for itself."""
    b = net.b
    parts = [
        b.gather(b.shape(x), np.int32([int(at)])) if isinstance(at, str) else np.int32([at]) for at in axes
    ]
    return b.concatenation(*parts, axis=0)


def as_sequence(compute):
    def recipe(net, x):
        rows = compute(net, net.b.reshape(x, shape=extents(net, x, "0", -1, CHANNELS)))
        return net.b.reshape(rows, shape=net.b.shape(x))

    return recipe


def as_signal(compute):
    def recipe(net, x):
        signal = net.b.reshape(x, shape=extents(net, x, "0", 1, -1, CHANNELS))
        return net.b.reshape(compute(net, signal), shape=net.b.shape(x))

    return recipe


def weights(net, *shape):
    return net.rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))


def conv(net, x, channels=CHANNELS, size=(1, 1), inputs=CHANNELS, **attrs):
    return net.b.conv_2d(x, *net.weights(x, (channels, *size, inputs)), **attrs, **net.coding())


def depthwise(net, x, channels=CHANNELS, size=(3, 3), **attrs):
    return net.b.depthwise_conv_2d(x, *net.weights(x, (1, *size, channels), 3), **attrs, **net.coding())


def bottleneck(net, x):
    wide = depthwise(net, conv(net, x, 3 * LANES + 1, activation="relu6"), 3 * LANES + 1, padding="same")
    return net.b.add(x, conv(net, wide, inputs=3 * LANES + 1))


def zero_state(net, rows):
    return net.b.fill(np.float32(0), shape=extents(net, rows, "0", CHANNELS))


def lstm(net, rows):
    names = (
        ("input_to_{}", (CHANNELS, CHANNELS)),
        ("recurrent_to_{}", (CHANNELS, CHANNELS)),
        ("{}_bias", (CHANNELS,)),
    )
    gates = ("input", "forget", "cell", "output")
    given = {name.format(gate): weights(net, *shape) for gate in gates for name, shape in names}
    state = zero_state(net, rows)
    return net.b.unidirectional_sequence_lstm(
        rows, output_state=state, cell_state=state, time_major=False, **given
    )


def gru(net, rows):
    b = net.b
    gates = b.tile(b.transpose(rows, perm=(1, 0, 2)), multiples=(1, 1, 3))
    recurrent = weights(net, 3 * CHANNELS, CHANNELS), weights(net, 3 * CHANNELS)
    return b.transpose(b.gru(gates, *recurrent, zero_state(net, rows))[0], perm=(1, 0, 2))


def mixing(net, x):
    scores = net.b.softmax(net.b.mul(net.b.batch_matmul(x, net.b.tanh(x), adj_y=True), 0.1))
    return net.b.batch_matmul(net.b.relu(scores), x)


def positive_rows(net, x):
    """How many there are depends on the data."""
    b = net.b
    rows = b.reshape(x, shape=(-1, CHANNELS))
    chosen = b.gather_nd(rows, b.where(b.greater(b.gather(rows, np.int32(0), axis=1), 1e9)))
    return b.add(x, b.reduce_sum(b.concatenation(chosen, b.mul(rows, 0.0), axis=0), axes=[0]))


def branch(net, x):
    b, type_ = net.b, ((None, None, None, CHANNELS),)
    arms = (function(lambda b, x, kind=kind: [getattr(b, kind)(x)], type_) for kind in ("tanh", "neg"))
    is_large = b.greater(b.reduce_max(b.abs(x), axes=[0, 1, 2, 3]), 1e9)
    return b.if_(b.reshape(is_large, shape=[1]), x, then_branch=next(arms), else_branch=next(arms))


def positions(net, x):
    b = net.b
    numbers = b.range(limit=b.gather(b.shape(x), np.int32(2)), dtype="int32")
    total = b.reduce_max(b.cast(numbers, dtype="int64"), axes=[0])
    return b.add(
        x,
        b.div(
            b.expand_dims(b.cast(numbers, dtype="float32"), axis=1),
            b.add(b.cast(total, dtype="float32"), 1.0),
        ),
    )


RECIPES = {
    "bottleneck": bottleneck,
    "3x3": lambda net, x: conv(net, x, size=(3, 3), padding="same"),
    "strided": lambda net, x: conv(net, x, size=(3, 3), padding="same", stride=2),
    "dilated": lambda net, x: depthwise(net, x, size=(3, 2), padding="same", dilation=(2, 3)),
    "grouped": lambda net, x: net.b.grouped_conv_2d(
        x, weights(net, CHANNELS, 1, 3, LANES), None, groups=2, padding="same"
    ),
    "wide": lambda net, x: conv(net, net.b.abs(conv(net, x, 9000)), inputs=9000),
    "transposed": lambda net, x: net.b.transpose_conv_2d(
        x, weights(net, CHANNELS, 3, 3, CHANNELS), None, padding="same", stride=2
    ),
    "signal": as_signal(lambda net, x: conv(net, x, size=(1, 5), padding="same", dilation=(1, 3))),
    "joined channels": lambda net, x: net.b.concatenation(
        conv(net, x, 3), conv(net, x, CHANNELS - 3), axis=3
    ),
    "joined rows": lambda net, x: net.b.concatenation(x, net.b.neg(x), axis=1),
    "joined pictures": lambda net, x: net.b.concatenation(net.b.abs(x), conv(net, x), axis=0),
    "excited": lambda net, x: net.b.mul(
        x, net.b.logistic(conv(net, net.b.mean(x, axes=[1, 2], keep_dims=True)))
    ),
    "pooled": lambda net, x: net.b.average_pool_2d(x, filter_h=3, filter_w=2, stride=2, padding="same"),
    "bilinear": lambda net, x: net.b.resize_bilinear(
        x, height_scale=2.0, width_scale=1.5, half_pixel_centers=True
    ),
    "nearest": lambda net, x: net.b.resize_nearest_neighbor(x, height=7, width=10, align_corners=True),
    "padded": lambda net, x: net.b.pad(x, paddings=[[0, 0], [1, 2], [0, 3], [0, 0]]),
    "turned": lambda net, x: net.b.reverse(net.b.transpose(x, perm=(0, 2, 1, 3)), axes=[1]),
    "sliced": lambda net, x: net.b.strided_slice(x, begin=[0, 0, -1], end=[99, 99, -99], strides=[1, 2, -1]),
    "summed": lambda net, x: net.b.tanh(net.b.cumsum(x, axis=2, exclusive=True)),
    "softmax": lambda net, x: net.b.softmax(x, axis=1),
    "mixing": mixing,
    "lstm": as_sequence(lstm),
    "gru": as_sequence(gru),
    "positive rows": positive_rows,
    "branch": branch,
    "positions": positions,
}


def program_of(net, compute, threads):
    graph = net.b.build(compute(net, net.input(*STORED, CHANNELS))).graph
    graph = replace(graph, likely_shapes=(((*LIKELY, CHANNELS),),))
    program = Program(graph, Context(threads, strategy_for(multi_axis=True)))
    assert {origin.name for origin in program.warm()} <= {"WHERE"}
    return program


def run_at(program, shape, rng):
    graph = program.graph
    inputs = [random_values(rng, (*shape, CHANNELS), graph.tensors[graph.inputs[0]].type.dtype)]
    try:
        run_graph(graph, inputs)
    except BadDataError:
        with pytest.raises(BadDataError):
            program.run(inputs, guarded_hooks())
    else:
        assert_agreement(graph, inputs, program.run(inputs, guarded_hooks()))


def check_at_many_extents(program, rng, least=1, large=(1, 90, 131)):
    shapes = [(rng.integers(1, 4), *rng.choice([n for n in EXTENTS if n >= least], 2)) for _ in range(6)]
    with mock.patch.object(Program, "_trace", side_effect=AssertionError("a new shape was lowered")):
        for shape in ((1, least, least), *shapes, large):
            run_at(program, shape, rng)
    for shape in ((0, 9, 9), (1, 0, 9), (2, 1, 0), (1, 1, 1)):
        run_at(program, shape, rng)


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_is_lowered_once_for_all_extents(name):
    large = (1, 3, 131) if name in ("wide", "lstm", "gru") else (1, 90, 131)
    check_at_many_extents(program_of(Layers(), RECIPES[name], 2), np.random.default_rng(0), large=large)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("layer", [conv, depthwise])
def test_windows_of_each_type(layer, dtype):
    for seed, window in enumerate(WINDOWS):
        program = program_of(
            Layers(dtype, seed), lambda net, x, window=window: layer(net, x, **window), 1 + seed % 2
        )
        check_at_many_extents(program, np.random.default_rng(seed), least=5, large=(2, 40, 51))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice([name for name in RECIPES if name != "wide"], 3)

    def compute(net, x):
        for name in names:
            x = RECIPES[name](net, x)
        return x

    check_at_many_extents(program_of(Layers(seed=seed), compute, 1 + seed % 3), rng, large=(1, 20, 31))


def test_sizes_beyond_the_limit_are_refused_before_any_kernel_runs():
    b = ModelBuilder()
    x = b.input("x", (None, 1), "float32")
    program = Program(
        b.build(b.reduce_sum(b.mul(x, b.transpose(x)), axes=[0, 1])).graph, Context(1, strategy_for(True))
    )
    program.warm()
    assert program.ready_commands([np.empty((23_170, 1), np.float32)])
    assert not program.ready_commands([np.empty((23_171, 1), np.float32)])
    with pytest.raises(BadDataError, match="above the limit"):
        program.run([np.empty((23_171, 1), np.float32)], guarded_hooks())


@pytest.mark.parametrize("size", [-2, 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)])
def test_sizes_that_would_overflow_are_refused(size):
    b = ModelBuilder()
    filled = b.fill(b.input("x", ()), shape=b.input("shape", (3,), "int64"))
    program = Program(b.build(b.neg(filled)).graph, Context(1, strategy_for(True)))
    program.warm()
    assert program.run([np.float32(2)[...], np.int64([2, 1, 3])], guarded_hooks())[0].sum() == -12
    with pytest.raises(BadDataError):
        program.run([np.float32(2)[...], np.int64([size] * 3)], guarded_hooks())
