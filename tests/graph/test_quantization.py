import numpy as np

from nnsched.graph.quantization import dequantize, quantize
from nnsched.graph.types import ChannelScales, Kind, TensorType


def test_halves_round_away_from_zero_and_extremes_saturate():
    real = np.array([0.25, -0.25, 1.25, np.inf, -np.inf, np.nan])
    assert quantize(real, TensorType(Kind.QUINT8, None, 0.5, 10)).tolist() == [11, 9, 13, 255, 0, 10]


def test_each_channel_has_its_own_scale():
    type_ = TensorType(Kind.QCHANNEL8, (2, 2), channels=ChannelScales(0, (0.5, 2.0)))
    stored = np.array([[-128, 1], [3, 127]], np.int8)
    assert dequantize(stored, type_).tolist() == [[-64, 0.5], [6, 254]]
    np.testing.assert_array_equal(quantize(dequantize(stored, type_), type_), stored, strict=True)
