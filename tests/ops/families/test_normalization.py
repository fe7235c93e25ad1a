import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from tests.ops.operands import level, ones, quantized, quantized_type, run


def test_softmax_survives_large_and_masked_logits():
    logits = [[1e30, 1e30, -np.inf]]
    assert run("SOFTMAX", logits).tolist() == [[0.5, 0.5, 0]]
    np.testing.assert_allclose(run("LOG_SOFTMAX", [[0.0, -1000.0]], beta=2.0), [[0, -2000]])


def test_l2_normalization_keeps_zeros_and_does_not_overflow():
    np.testing.assert_allclose(
        run("L2_NORMALIZATION", [[0.0, 0.0], [3e30, 4e30]]), [[0, 0], [0.6, 0.8]], 1e-6
    )


def test_a_vast_radius_covers_the_whole_axis():
    result = run("LOCAL_RESPONSE_NORMALIZATION", [[3.0], [4.0]], radius=2**31 - 1, bias=75.0, axis=0)
    np.testing.assert_allclose(result, [[0.3], [0.4]], 1e-6)


@pytest.mark.parametrize("name", ["SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION", "INSTANCE_NORMALIZATION"])
@pytest.mark.parametrize("shape", [(0, 1, 1, 2), (2, 0, 1, 0)])
def test_empty_inputs(name, shape):
    assert run(name, ones(*shape)).shape == shape


def test_levels():
    stored = quantized([[1]], np.uint8, 0.5)
    assert [level("SOFTMAX", ones(*[1] * rank)) for rank in range(1, 6)] == [3, 1, 3, 1, None]
    assert level("SOFTMAX", stored, to=quantized_type(np.uint8, 1 / 256)) == 1
    assert level("SOFTMAX", stored) is None
    assert level("L2_NORMALIZATION", stored) is None
    assert level("LOG_SOFTMAX", stored) is None


@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [
        ("SOFTMAX", {"beta": 0.0}, "beta must be positive"),
        ("LOG_SOFTMAX", {"beta": np.nan}, "beta must be positive"),
        ("L2_NORMALIZATION", {"axis": 2}, "out of range"),
        ("LOCAL_RESPONSE_NORMALIZATION", {"radius": -1}, "must not be negative"),
        ("INSTANCE_NORMALIZATION", {}, "must have rank 4"),
    ],
)
def test_refusals(name, attrs, message):
    with pytest.raises(BadDataError, match=message):
        run(name, ones(2, 2), **attrs)
