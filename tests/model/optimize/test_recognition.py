"""Formulas are recognised however they are spelt, and their look-alikes are left alone."""

import numpy as np
import pytest

from tests.onnx_files import agreeing, kinds_in, noise, onnx_file

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "four": 4,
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
SQUARES = "s = Pow (x, two) v = ReduceMean <axes = [{}]> (s) e = Add (v, tiny) "
SUMMED = """s = Mul (x, x) axes = Constant <value_ints = [2]> () t = ReduceSum <keepdims = 0> (s, axes)
    m = Div (t, {}) v = Unsqueeze (m, axes) e = Add (tiny, v) r = Sqrt (e) y = Div (x, r)"""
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
        (
            SQUARES.format(-1) + "r = Sqrt (e) i = Div (one, r) u = Mul (x, i) y = Mul (scale, u)",
            "RMS_NORMALIZATION",
        ),
        (SQUARES.format(2) + "p = Neg (half) i = Pow (e, p) y = Mul (i, x)", "RMS_NORMALIZATION"),
        (SQUARES.format(2) + "r = Sqrt (e) u = Div (x, r) y = Add (u, scale)", None),
        (SQUARES.format(2) + "r = Sqrt (e) y = Mul (x, r)", None),
        (SQUARES.format(2) + "r = Sqrt (e) y = Div (s, r)", None),
        (SQUARES.format(1) + "r = Sqrt (e) y = Div (x, r)", None),
        (
            "m = ReduceMean <axes = [2]> (x) c = Sub (x, m) y = SimplifiedLayerNormalization (c, scale)",
            "LAYER_NORMALIZATION",
        ),
        (SUMMED.format("four"), "RMS_NORMALIZATION"),
        (SUMMED.format("three"), None),
        (SOFTMAX.format(2), "SOFTMAX"),
        (SOFTMAX.format(1), None),
    ],
)
def test_a_formula_becomes_one_operation(body, kind):
    file = onnx_file(f"(float[N, L, 4] x) => (y) {{ {body} }}", scale=noise(4), **CONSTANTS)
    kinds = kinds_in(agreeing(file, [3 * noise(2, 5, 4)]))
    assert kinds == {kind: 1} if kind else kinds.total() > 1


BOUNDS = {f"at{n}": [n] for n in range(9)} | {"last": [-1], "flat": [0, 0, 8]}
HALVES = "a = Slice (x, at0, at4, last) b = Slice (x, at4, at8, last) "
NEIGHBOURS = "a = Slice (x, at0, at8, last, at2) b = Slice (x, at1, at8, last, at2) "
END_TO_END = "{2} = Concat <axis = -1> ({0}, {1}) "
STACKED = (
    "u = Unsqueeze ({}, last) v = Unsqueeze ({}, last) w = Concat <axis = -1> (u, v) {} = Reshape (w, flat) "
)


def by_whole_rows(join, *parts):
    return f"n = Neg (b) {join.format(*parts, 'r')} p = Mul (cos, x) q = Mul (r, sin) y = Add (q, p)"


def by_halves(join, last="s"):
    return f"""c = Slice (cos, at0, at4, last) s = Slice (sin, at0, at4, last) ac = Mul (a, c) bs = Mul (s, b)
        bc = Mul (b, c) as = Mul (a, {last}) l = Sub (ac, bs) r = Add (as, bc) {join.format("l", "r", "y")}"""


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (HALVES + by_whole_rows(END_TO_END, "n", "a"), 1),
        ("a, b = Split <axis = -1> (x) " + by_whole_rows(END_TO_END, "n", "a"), 1),
        ("b, a = Split <axis = -1> (x) " + by_whole_rows(END_TO_END, "n", "a"), 0),
        (HALVES + by_whole_rows(END_TO_END, "a", "n"), 0),
        (HALVES + by_whole_rows(STACKED, "n", "a"), 0),
        (NEIGHBOURS + by_whole_rows(STACKED, "n", "a"), 1),
        (NEIGHBOURS + by_whole_rows(END_TO_END, "n", "a"), 0),
        (HALVES + by_halves(END_TO_END), 1),
        (HALVES + by_halves(END_TO_END, "c"), 0),
        (NEIGHBOURS + by_halves(STACKED), 1),
    ],
)
def test_rotary_embedding_is_recognised_in_each_spelling(body, count):
    text = f"(float[N, L, 8] x, float[L, 8] cos, float[L, 8] sin) => (y) {{ {body} }}"
    graph = agreeing(onnx_file(text, **BOUNDS), [noise(2, 5, 8), *noise(2, 5, 8)[::-1] * 2])
    assert kinds_in(graph)["ROTARY_EMBEDDING"] == count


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
        (SCALED + "t = Tanh (s) u = Mul (t, three) v = Add (u, m) w = Softmax (v)", 1),
        (SCALED + "v = Add (s, m) t = Tanh (v) w = Softmax (t)", 0),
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
