"""Tensors of double and of uint16."""

import numpy as np
import pytest

from tests.onnx_files import agreeing_on_the_cpu, assert_gives, noise, onnx_file

FINE = 1 + np.float64(noise(2, 3, 4)) / 3e6
"""float32 would round most of its differences away."""


@pytest.mark.parametrize(
    "body",
    [
        "a = Sub (x, one) y = Mul (a, large)",
        "a = Mul (x, large) y = Sin (a)",
        "y = MatMul (x, w)",
        "a = Transpose <perm = [0, 2, 1]> (x) s = MatMul (x, a) p = Softmax (s) y = MatMul (p, x)",
        "y = ReduceLogSumExp <axes = [1]> (x)",
        "y = ReduceL2 <axes = [1]> (x)",
        "y = CumSum (x, axis)",
        "y = LayerNormalization <epsilon = 0.0> (x, row, row)",
        "y = Pad (x, pads, one)",
        "y, i = TopK (x, two)",
        "y = MaxPool <kernel_shape = [2]> (x)",
        "y = Clip (x, one)",
        "a = Greater (x, one) y = Where (a, x, large)",
        "n = Size (x) m = Cast <to = 11> (n) y = Range (one, m, third)",
    ],
)
def test_doubles_keep_their_precision(body):
    weights = {"w": FINE[0].T, "row": FINE[0, 0], "pads": [0, 1, 0, 0, 0, 2], "axis": 1, "two": [2]}
    file = onnx_file(f"(double[N, 3, 4] x) => (y) {{ {body} }}", one=1.0, large=1e6, third=1 / 3, **weights)
    agreeing_on_the_cpu(file, [FINE], tolerance=1e-7 if "Layer" in body else 1e-12)


def test_a_convolution_of_doubles_keeps_their_precision():
    file = onnx_file("(double[2, 3, 4] x) => (y) { y = Conv (x, w) }", w=FINE)
    assert_gives(file, ([FINE], [np.einsum("ncl,mcl->nm", FINE, FINE)[..., None]]), tolerance=1e-12)


@pytest.mark.parametrize("zero", [np.uint16(30000), np.int16(-7), np.uint16([0, 65535])])
def test_sixteen_bit_quantisation_saturates(zero):
    text = "(float[N, 2] x) => (q, y) { q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z) }"
    file = onnx_file(text, 21, s=np.full(zero.shape, 2**-10, np.float32), z=zero)
    agreeing_on_the_cpu(file, [noise(20, 2) * 70], tolerance=0)


def test_uint16_is_unsigned_and_wraps():
    text = """(uint16[4] x, uint16[4] z) => (sum, part, less, real, back) {
        sum = Add (x, z) part = Div (x, z) less = Less (x, z)
        real = Cast <to = 1> (x) back = Cast <to = 4> (real)
    }"""
    x, z = np.uint16([65535, 40000, 3, 0]), np.uint16([2, 7, 50000, 1])
    assert_gives(onnx_file(text), ([x, z], [x + z, x // z, x < z, np.float32(x), x]), tolerance=0)
