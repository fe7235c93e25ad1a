"""Formulas are recognised however they are spelt, and their look-alikes are left alone."""

import numpy as np
import pytest

from tests.onnx_files import agreeing, kinds_in, noise, onnx_file

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "root": 2**0.5,
    "slope": 0.7978845608,
    "cubic": 0.044715,
}
CONSTANTS = {name: np.float32(number) for name, number in {**NUMBERS, "tiny": 1e-5, "low": -np.inf}.items()}

ERF = "a = Div (x, root) b = Erf (a) gate = Add (b, one) "
TANH = """a = Pow (x, three) b = Mul (cubic, a) c = Add (x, b) d = Mul (c, slope) e = Tanh (d)
    gate = Add (one, e) """
MOMENTS = """m = ReduceMean <axes = [{0}]> (x) c = Sub (x, m) s = Pow (c, two)
    v = ReduceMean <axes = [{1}]> (s) e = Add (v, tiny) r = Sqrt (e) """
SOFTMAX = """m = ReduceMax <axes = [2]> (x) c = Sub (x, m) e = Exp (c) axes = Constant <value_ints = [{}]> ()
    s = ReduceSum (e, axes) y = Div (e, s)"""


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (ERF + "h = Mul (x, gate) y = Mul (h, half)", "GELU"),
        (ERF + "h = Mul (half, x) y = Mul (gate, h)", "GELU"),
        (ERF + "h = Div (gate, two) y = Mul (x, h)", "GELU"),
        (ERF + "h = Mul (x, gate) y = Mul (h, three)", None),
        (ERF.replace("root", "two") + "h = Mul (x, gate) y = Mul (h, half)", None),
        (TANH + "h = Mul (x, half) y = Mul (h, gate)", "GELU"),
        (TANH.replace("three", "two") + "h = Mul (x, half) y = Mul (h, gate)", None),
        ("gate = HardSigmoid <alpha = 0.16666667> (x) y = Mul (x, gate)", "HARD_SWISH"),
        ("gate = HardSigmoid (x) y = Mul (x, gate)", None),
        (MOMENTS.format(-1, 2) + "u = Div (c, r) y = Mul (u, scale)", "LAYER_NORMALIZATION"),
        (MOMENTS.format(2, 2) + "i = Reciprocal (r) y = Mul (i, c)", "LAYER_NORMALIZATION"),
        (MOMENTS.format(1, 2) + "y = Div (c, r)", None),
        (MOMENTS.format(2, 2) + "y = Div (x, r)", None),
        (SOFTMAX.format(2), "SOFTMAX"),
        (SOFTMAX.format(1), None),
    ],
)
def test_a_formula_becomes_one_operation(body, kind):
    file = onnx_file(f"(float[N, L, 4] x) => (y) {{ {body} }}", scale=noise(4), **CONSTANTS)
    kinds = kinds_in(agreeing(file, [3 * noise(2, 5, 4)]))
    assert kinds == {kind: 1} if kind else kinds.total() > 1


HEADS = """size = Shape <end = 2> ({source}) shape = Concat <axis = 0> (size, split) a = Reshape (x, shape)
    n = Neg (x) b = Reshape (n, shape) q = Transpose <perm = [0, 2, 1, 3]> (a)
    k = Transpose <perm = [0, 2, 3, 1]> (b) axes = Constant <value_ints = [1, 2]> ()
    m = Unsqueeze (mask, axes) """
SCALED = "p = MatMul (q, k) s = Div (p, root) "


@pytest.mark.parametrize("source", ["x", "mask"])
@pytest.mark.parametrize(
    ("body", "count"),
    [
        (SCALED + "w = Softmax (s)", 1),
        ("h = Mul (q, half) s = MatMul (h, k) t = Add (m, s) w = Softmax (t)", 1),
        ("p = MatMul (q, k) t = Add (p, m) s = Mul (t, three) w = Softmax (s)", 1),
        (SCALED + "c = Less (m, half) t = Where (c, s, low) w = Softmax (t)", 1),
        (SCALED + "u = Softmax (s) c = IsNaN (u) z = Sub (one, one) w = Where (c, z, u)", 1),
        (SCALED + "c = Less (m, half) t = Where (c, s, one) w = Softmax (t)", 0),
        (SCALED + "t = Mul (s, m) w = Softmax (t)", 0),
        (SCALED + "w = Softmax <axis = 2> (s)", 0),
    ],
)
def test_attention_is_recognised_through_its_scales_and_masks(body, count, source):
    text = f"""(float[N, L, 8] x, float[N, L] mask) => (y) {{
        {HEADS.format(source=source)} {body} y = MatMul (w, q)
    }}"""
    graph = agreeing(onnx_file(text, split=[-1, 4], **CONSTANTS), [noise(2, 5, 8), noise(2, 5)])
    assert kinds_in(graph)["ATTENTION"] == count
