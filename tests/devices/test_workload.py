import numpy as np
import pytest

from nnsched.devices import Costs, Kind, Performance
from nnsched.devices.cost.prediction import compute_seconds, weighted_amounts
from nnsched.devices.cost.work import Work
from nnsched.devices.cost.workload import workloads
from tests.fakes import model_of

IMAGE = (1, 10, 10, 16)


def amounts(function, shape=IMAGE):
    return weighted_amounts(model_of(function, shape).graph, Costs())


def convolution(b, x, channels=16, taps=1):
    return b.conv_2d(x, np.ones((channels, taps, taps, 16), np.float32), padding="same")


@pytest.mark.parametrize(
    ("function", "work", "amount"),
    [
        (convolution, Work.FLOAT_PRODUCTS, 1600 * 16),
        (lambda b, x: convolution(b, x, channels=9), Work.FLOAT_PRODUCTS, 1600 * 16),
        (lambda b, x: convolution(b, x, taps=3), Work.FLOAT_3X3_PRODUCTS, 1600 * 16 * 9),
        (lambda b, x: b.batch_matmul(x, x, adj_y=True), Work.WEIGHT_BYTES, 6400),
        (lambda b, x: b.transpose(x, perm=(0, 3, 1, 2)), Work.SHUFFLED_ELEMENTS, 1600),
        (lambda b, x: b.concatenation(x, x, axis=3), Work.COPIED_BYTES, 12800),
        (lambda b, x: b.tanh(x), Work.CURVED_ELEMENTS, 1600),
        (lambda b, x: b.local_response_normalization(x, radius=1), Work.INTERPRETED_ELEMENTS, 1600),
    ],
)
def test_each_operation_has_its_class(function, work, amount):
    assert amounts(function)[work] == pytest.approx(amount)


def test_a_reshape_is_free():
    assert not amounts(lambda b, x: b.reshape(x, shape=(-1,)))


def test_only_a_private_result_fuses():
    def model(b, x):
        first = convolution(b, b.pad(x, paddings=((0, 0), (1, 1), (1, 1), (0, 0))))
        second = convolution(b, b.relu(first))
        return b.tanh(second), second

    hosts = [
        each.host and each.host.origin.index for each in workloads(model_of(model, IMAGE).graph).values()
    ]
    assert hosts == [1, None, 1, None, None]


def test_time_goes_by_the_figure_for_the_type():
    graph = model_of(convolution, IMAGE).graph
    quick = Costs({Kind.FLOAT32: Performance(time=0.25)})
    assert compute_seconds(graph, quick) == pytest.approx(compute_seconds(graph, Costs()) / 4)
