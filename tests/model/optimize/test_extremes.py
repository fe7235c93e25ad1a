"""Rewrites keep a model's meaning for the largest floats, and in float16."""

import numpy as np
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import assert_gives, kinds_in, onnx_file

LOWEST = np.finfo(np.float32).min


def after_a_layer(steps, x, weights, **constants):
    """The graph of a dense layer and the steps after it, and its result."""
    type_ = "float16" if x.dtype == np.float16 else "float"
    text = f"({type_}[1, 2] x) => ({type_}[1, 1] y) {{ sum = MatMul (x, w) {steps} }}"
    constants = {name: x.dtype.type(number) for name, number in constants.items()}
    graph = nnsched.load(onnx_file(text, w=np.array(weights, x.dtype).reshape(2, 1), **constants)).graph
    return graph, run_graph(graph, [x.reshape(1, 2)])[0].item()


@pytest.mark.parametrize(
    ("steps", "number", "x", "expected"),
    [
        ("y = Mul (sum, c)", LOWEST, [2, -2], 0),
        ("y = Div (sum, c)", 2.0**-126, [8, -8], 0),
        ("up = Add (sum, c) y = Sub (up, c)", 1.5 * 2**23, [2, 0.75], 3),
    ],
)
def test_a_huge_constant_stays_out_of_the_weights(steps, number, x, expected):
    assert after_a_layer(steps, np.float32(x), [1, 1], c=number)[1] == expected


def test_float16_weights_are_not_rounded_again():
    x, weights = np.float16([1000, -1000]), [1.001, 1]
    assert after_a_layer("y = Mul (sum, c)", x, weights, c=0.7)[1] == pytest.approx(0.684, abs=1e-3)


def test_a_float16_bias_does_not_overflow():
    steps = "up = Add (sum, c) y = Add (up, c)"
    assert after_a_layer(steps, np.float16([-40000, 0]), [1, 1], c=40000)[1] == 40000


def test_what_is_exact_in_float16_is_folded():
    steps = "up = Add (sum, c) y = Mul (up, half)"
    graph, result = after_a_layer(steps, np.float16([1, 2]), [1, 1], c=0.25, half=0.5)
    assert (kinds_in(graph), result) == ({"FULLY_CONNECTED": 1}, 1.625)


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (np.int64([3, 7, -10]), np.float32(15), [3**15, 7**15, -(10**15)]),
        (np.int32([46339, 2, -1]), np.float32([2, -1, -3]), [46339**2, 0, -1]),
        (np.float16([-1, -1]), np.int64([2049, 2050]), [-1, 1]),
    ],
)
def test_a_power_keeps_the_digits_of_both_operands(base, exponent, expected):
    text = f"({base.dtype}[n] x) => ({base.dtype}[n] y) {{ y = Pow (x, e) }}"
    with nnsched.Runtime() as runtime:
        net = runtime.compile_sync(nnsched.load(onnx_file(text, e=exponent)), shapes=[base.shape])
        assert net.run_sync(base)[0].tolist() == expected


@pytest.mark.parametrize(("type_", "fused"), [("float", 1), ("float16", 0)])
def test_rms_normalization_overflows_where_the_file_does(type_, fused):
    dtype = np.float32 if fused else np.float16
    text = f"""({type_}[n, 2] x) => ({type_}[n, 2] y) {{
        s = Mul (x, x) v = ReduceMean <axes = [1]> (s) e = Add (v, tiny) r = Sqrt (e) y = Div (x, r)
    }}"""
    x = np.array([[np.finfo(dtype).max / 4, 1], [np.inf, 1], [np.nan, 1], [0, 0], [2, -2]], dtype)
    expected = np.array([[0, 0], [np.nan, 0], [np.nan, np.nan], [0, 0], [1, -1]], dtype)
    graph = assert_gives(onnx_file(text, tiny=dtype(1e-4)), ([x], [expected]))
    assert kinds_in(graph)["RMS_NORMALIZATION"] == fused
