import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.types import Kind, TensorType
from tests.ops.operands import Operand, quantized, run_all


def basic_inputs(features=3, units=16):
    random = np.random.default_rng(0)

    def stored(shape, scale, zero_point):
        return quantized(random.integers(0, 256, shape), np.uint8, scale, zero_point)

    weights = [stored((units, size), 2**-8, 120) for size in (features, units) for _ in range(4)]
    bias_type = TensorType(Kind.INT32, (units,), 2**-15)
    biases = [Operand(random.integers(-40000, 40000, units, np.int32), bias_type) for _ in range(4)]
    cell = quantized(random.integers(-8000, 8000, (4, units)), np.int16, 2**-11)
    return [stored((4, features), 2**-7, 128), *weights, *biases, cell, stored((4, units), 2**-7, 128)]


def step(inputs):
    return run_all("QUANTIZED_16BIT_LSTM", *inputs, to=[inputs[13].type, inputs[14].type])


def test_the_16_bit_step_follows_the_real_equations():
    inputs = basic_inputs()
    x, *weights, cell, previous = (
        (each.array - float(each.type.zero_point)) * each.type.scale for each in inputs
    )
    admit, keep, update, show = (
        np.hstack([x, previous]) @ np.hstack([weights[4 + gate], weights[gate]]).T + weights[8 + gate]
        for gate in range(4)
    )
    cell = cell / (1 + np.exp(-keep)) + np.tanh(update) / (1 + np.exp(-admit))
    actual_cell, actual_output = step(inputs)
    np.testing.assert_allclose(actual_cell, cell * 2048, atol=3)
    np.testing.assert_allclose(actual_output, np.tanh(cell) / (1 + np.exp(-show)) * 128 + 128, atol=1)


@pytest.mark.parametrize(
    ("position", "message"), [(0, "scale 1/128"), (6, "one quantisation"), (10, "biases"), (13, "1/2048")]
)
def test_the_16_bit_step_has_fixed_scales(position, message):
    inputs = basic_inputs()
    type_ = inputs[position].type
    inputs[position] = Operand(inputs[position].array, TensorType(type_.kind, type_.shape, 0.5))
    with pytest.raises(BadDataError, match=message):
        step(inputs)
