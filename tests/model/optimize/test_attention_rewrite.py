"""Attention keeps the meaning of what it replaces, at any broadcast and with any masks."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import agreeing, kinds_in, noise, onnx_file, parsed

LOWEST = np.finfo(np.float32).min
NUMBERS = {"zero": 0, "half": 0.5, "two": 2, "low": LOWEST, "huge": -1e30, "none": -np.inf}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
PRODUCT = "t = Transpose <perm = [0, 1, 3, 2]> (k) s0 = MatMul (q, t) "
GUARDED = "u = Softmax ({}) c = IsNaN (u) w = Where (c, zero, u) y = MatMul (w, v)"
STEPS = [
    "Where (a, {}, low)",
    "Where (b, low, {})",
    "Where (b, {}, huge)",
    "Where (a, none, {})",
    "Add ({}, m)",
    "Mul (two, {})",
    "Div ({}, two)",
]


def as_written(text, inputs, opset=17, **constants):
    """Our graph and its outputs, and those of ONNX's own evaluator, which rewrites nothing."""
    model = parsed(text, opset, **constants)
    feed = {each.name: x for each, x in zip(model.graph.input, inputs, strict=True)}
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feed)
    graph = nnsched.load(model.SerializeToString()).graph
    return graph, run_graph(graph, inputs), expected


@pytest.mark.parametrize("first", STEPS)
def test_masks_and_scales_in_any_order(first):
    a, b = np.tri(5, 6, -1, bool), (noise(2, 1, 1, 6) > 0)
    m = np.where(noise(5, 6) > 0, LOWEST, noise(6))
    inputs = [noise(2, 2, 5, 4), noise(2, 2, 6, 4), noise(2, 2, 6, 3), a, b, m]
    inputs[0][1, 1, 3] = np.nan
    for others in list(itertools.product(STEPS, repeat=2))[STEPS.index(first) % 3 :: 3]:
        steps = " ".join(f"s{at + 1} = {step.format(f's{at}')}" for at, step in enumerate((first, *others)))
        text = f"""(float[N, 2, Q, 4] q, float[N, 2, K, 4] k, float[N, 2, K, 3] v, bool[Q, K] a,
            bool[N, 1, 1, K] b, float[Q, K] m) => (y) {{ {PRODUCT} {steps} {GUARDED.format("s3")} }}"""
        graph, (result,), (expected,) = as_written(text, inputs, **CONSTANTS)
        assert kinds_in(graph)["ATTENTION"] == 1
        if "Add" in steps:  # The file lets a NaN through a mask that is added, and we do not.
            result[1, 1, 3] = expected[1, 1, 3]
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5, err_msg=steps)


@pytest.mark.parametrize("junk", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize(
    "masking",
    ["s = Where (a, s0, none)", "s = Where (a, s0, low)", "m = Where (a, zero, low) s = Add (m, s0)"],
)
def test_what_a_mask_excludes_does_not_reach_the_result(masking, junk):
    text = f"""(float[1, 2, 3, 4] q, float[1, 2, 6, 4] k, float[1, 2, 6, 3] v, bool[6] a) => (y) {{
        {PRODUCT} {masking} w = Softmax (s) y = MatMul (w, v) }}"""
    q, k, v, a = inputs = [noise(1, 2, 3, 4), noise(1, 2, 6, 4), noise(1, 2, 6, 3), np.arange(6) > 1]
    graph, _, (expected,) = as_written(text, inputs, **CONSTANTS)
    k[:, :, :2] = v[:, :, :2] = junk
    np.testing.assert_allclose(run_graph(graph, [q, k, v, a])[0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("heads", "count"), [((2, 2, 2), 1), ((2, 1, 1), 1), ((1, 1, 1), 0), ((1, 2, 2), 0)])
def test_any_input_may_broadcast_in_a_run(heads, count):
    q, k, v = heads
    text = f"""(float[A, {q}, B, 4] q, float[C, {k}, D, 4] k, float[E, {v}, F, 3] v,
        float[G, H, I, J] m) => (y) {{ {PRODUCT} s = Add (s0, m) w = Softmax (s) y = MatMul (w, v) }}"""
    feeds = [
        [noise(a, q, queries, 4), noise(c, k, keys, 4), noise(e, v, 6, 3), noise(g, 2, 5, 6)]
        for a, c, e, g in itertools.product([1, 3], repeat=4)
        for queries, keys in [(5, 6), (1, 1)]
    ]
    assert kinds_in(agreeing(onnx_file(text), *feeds))["ATTENTION"] == count


def test_a_constant_mask_of_zeros_may_still_broadcast():
    text = f"""(float[N, 2, 5, 4] q, float[N, 2, 6, 4] k, float[N, 2, 6, 3] v) => (y)
        {{ {PRODUCT} s = Add (s0, m) w = Softmax (s) y = MatMul (w, v) }}"""
    file = onnx_file(text, m=np.zeros((3, 1, 1, 6), np.float32))
    assert (
        kinds_in(agreeing(file, [noise(1, 2, 5, 4), noise(1, 2, 6, 4), noise(1, 2, 6, 3)]))["ATTENTION"] == 1
    )


@pytest.mark.parametrize(("axis", "repeats", "left"), [(2, [1, 1, 3, 1, 1], 0), (1, [1, 3, 1, 1, 1], 2)])
@pytest.mark.parametrize("repeat", ["Expand", "Tile"])
def test_a_cache_with_shared_heads_is_read_in_place(repeat, axis, repeats, left):
    """Only heads that are each repeated in a row are shared."""
    spread = "{0}1 = Unsqueeze (past_{0}, axis) {0}2 = {1} ({0}1, repeats) {0} = Reshape ({0}2, merged) "
    text = f"""(float[N, 6, Q, 4] q, float[N, 2, K, 4] past_k, float[N, 2, K, 4] past_v) => (y) {{
        {spread.format("k", repeat)} {spread.format("v", repeat)}
        {PRODUCT} w = Softmax (s0) y = MatMul (w, v) }}"""
    file = onnx_file(text, axis=[axis], repeats=repeats, merged=[0, 6, -1, 4])
    kinds = kinds_in(agreeing(file, [noise(2, 6, 1, 4), noise(2, 2, 7, 4), -noise(2, 2, 7, 4)]))
    assert (kinds["BROADCAST_TO"] + kinds["TILE"], kinds["ATTENTION"]) == (left, 1)
    assert kinds["TRANSPOSE"] == 1  # That of the output.


def test_a_small_operand_does_not_draw_a_large_one_into_its_layout():
    """As a table of rotary positions might."""
    text = """(float[N, L, 3, 4] x, float[N, 1, 4, L] table) => (y) {
        a = Transpose <perm = [0, 3, 1, 2]> (table) b = Mul (x, a)
        y = Transpose <perm = [0, 2, 1, 3]> (b) }"""
    graph = agreeing(onnx_file(text), [noise(2, 5, 3, 4), noise(2, 1, 4, 5)])
    turned = [each.inputs[0] for each in graph.operations if each.kind == "TRANSPOSE"]
    assert graph.inputs[0] not in turned


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("window", ["", ", left_window_size = 2, right_window_size = 1"])
@pytest.mark.parametrize(
    ("rest", "outputs"),
    [("m", "y"), ("m, pk, pv", "y, nk, nv"), ('m, "", "", n', "y"), ('"", pk, pv', "y, nk, nv")],
)
def test_the_operator_with_open_shapes(rest, outputs, window, causal):
    """From opset 24 a short mask is padded, even one of a single key."""
    text = f"""(float[N, 4, Q, 4] q, float[N, 2, K, 4] k, float[N, 2, K, 3] v, bool[Q, M] m,
        float[N, 2, P, 4] pk, float[N, 2, P, 3] pv, int64[N] n) => ({outputs})
        {{ {outputs} = Attention <is_causal = {causal}{window}> (q, k, v, {rest}) }}"""
    for masked in 1, 4, 5:
        inputs = [noise(2, 4, 3, 4), noise(2, 2, 5, 4), noise(2, 2, 5, 3), noise(3, masked) > -0.5]
        inputs += [noise(2, 2, 2, 4), noise(2, 2, 2, 3), np.array([2, 4])]
        graph, results, expected = as_written(text, inputs, 25)
        assert kinds_in(graph)["ATTENTION"] == 1
        for pair in zip(results, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-6)
