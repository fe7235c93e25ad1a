import math

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.recurrence import CellActivation
from tests.ops.operands import level, ones, plain_type, run, run_all

FLOAT = plain_type(np.float32)
ONE_WAY, BOTH_WAYS = "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"
DOUBLING = [[[1.0]], [[2.0]], [0.0], [[0.0]]]
"""Weights and a state: each step adds its input to twice the state."""


def sequence(*values):
    return np.float32(values).reshape(1, -1, 1)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (CellActivation.NONE, [-2, 7]),
        (CellActivation.RELU, [0, 7]),
        (CellActivation.RELU1, [-1, 1]),
        (CellActivation.RELU6, [0, 6]),
        (CellActivation.TANH, [math.tanh(-2), math.tanh(7)]),
        (CellActivation.SIGMOID, [1 / (1 + math.exp(2)), 1 / (1 + math.exp(-7))]),
    ],
)
def test_activations(activation, expected):
    inputs = [[-2.0], [7.0]], *DOUBLING[:3], [[0.0], [0.0]]
    for result in run_all("RNN", *inputs, to=[FLOAT] * 2, activation=activation):
        np.testing.assert_allclose(result[:, 0], expected, rtol=1e-6)


def test_an_empty_sequence_keeps_the_state():
    outputs, state = run_all(ONE_WAY, sequence(), *DOUBLING[:3], [[5.0]], to=[FLOAT] * 2)
    assert (outputs.shape, state.tolist()) == ((1, 0, 1), [[5]])


@pytest.mark.parametrize(
    ("aux", "forward", "backward", "needs"),
    [
        ([], [1, 4, 11], [17, 8, 3], 3),
        ([sequence(0, 0, 1)], [1, 4, 11], [4, 2, 1], 4),
        ([sequence(0, 0, 1), [[10.0]], [[100.0]]], [1, 4, 21], [417, 208, 103], 3),
    ],
)
def test_the_ways_to_link_two_directions(aux, forward, backward, needs):
    inputs = sequence(1, 2, 3), *DOUBLING, *DOUBLING, *aux
    assert [each.ravel().tolist() for each in run_all(BOTH_WAYS, *inputs, to=[FLOAT] * 2)] == [
        forward,
        backward,
    ]
    assert level(BOTH_WAYS, *inputs, to=[FLOAT] * 2) == needs


@pytest.mark.parametrize(
    ("aux", "message"),
    [
        ([sequence(1, 2)], "aux_input must have shape"),
        ([ones(3)], "aux_input must have shape"),
        ([sequence(1), ones(1, 1)], "bw_aux_weights cannot be omitted"),
        ([sequence(1), None, ones(1, 1)], "bw_aux_weights must be omitted"),
    ],
)
def test_bad_links(aux, message):
    with pytest.raises(BadDataError, match=message):
        run(BOTH_WAYS, sequence(1), *DOUBLING, *DOUBLING, *aux, merge_outputs=True)


def test_bad_sequences():
    with pytest.raises(BadDataError, match="time_major must be 0 or 1"):
        run(ONE_WAY, sequence(1), *DOUBLING, time_major=2)
    with pytest.raises(BadDataError, match="no features"):
        run(ONE_WAY, ones(1, 10**8, 0), ones(1, 0), *DOUBLING[1:])


@pytest.mark.parametrize("slots", [2, 3])
def test_svdf_filters_its_memory(slots):
    weights = [[1.0], [1000.0]], [[100.0, 10.0, 1.0], [0.0, 0.0, 1.0]], [0.5]
    state, outputs = np.zeros((1, 2 * slots), np.float32), []
    for x in (1.0, 2.0, 3.0, 4.0):
        state, output = run_all("SVDF", [[x]], *weights, state, to=[FLOAT] * 2, rank=2)
        outputs.append(output.item())
    assert outputs == [1001.5, 2012.5, 3123.5, 4234.5]


@pytest.mark.parametrize(("slots", "rank", "message"), [(3, 0, "rank"), (3, 3, "rank"), (1, 1, "state")])
def test_bad_svdf(slots, rank, message):
    with pytest.raises(BadDataError, match=message):
        run_all(
            "SVDF", ones(1, 5), ones(4, 5), ones(4, 3), None, ones(1, 4 * slots), to=[FLOAT] * 2, rank=rank
        )
