"""Tensors whose rank only a run can tell."""

import numpy as np
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import agreeing, agreeing_on_the_cpu, assert_gives, noise, onnx_file

SQUEEZE_IF_ONE = """n = Shape <start = 2> (x) single = Equal (n, one) a = If (single) <
    then_branch = yes () => (t) { t = Squeeze (x, two) }, else_branch = no () => (e) { e = Identity (x) }>"""
"""As PyTorch writes `x.squeeze(2)`."""
WEIGHTS = {"one": [1], "two": [2], "zero": [0], "v": noise(4) + 2, "s": np.float32([2]), "w": noise(3, 4)}


def file_of(squeeze, body):
    return onnx_file(f"(float[N, 4, L] x) => (y) {{ {squeeze} {body} }}", **WEIGHTS)


@pytest.mark.parametrize("squeeze", [SQUEEZE_IF_ONE, "a = Squeeze (x)"], ids=["if", "all"])
@pytest.mark.parametrize(
    "body",
    [
        "y = BatchNormalization (a, v, v, v, v)",
        "b = Flatten (a) y = Sin (b)",
        "y = Slice (a, zero, two, one)",
        "b = Transpose (a) y = ArgMax <axis = 1> (b)",
        "b = Relu (a) y = ReduceMean (b)",
        "b, y = Split <axis = 1> (a)",
        "b, y = TopK <axis = 1> (a, two)",
        'y = Einsum <equation = "a..., a... -> ..."> (a, a)',
    ],
)
def test_an_operator_follows_the_rank_that_a_squeeze_leaves(squeeze, body):
    check = agreeing_on_the_cpu if "Batch" in body else agreeing
    check(file_of(squeeze, body), [noise(3, 4, 1)], [noise(2, 4, 5)])


def test_a_product_takes_a_vector_or_a_matrix():
    agreeing(
        file_of("a = Squeeze (x) b = Neg (a)", "c = Transpose (b) y = MatMul (a, c)"),
        [noise(1, 4, 1)],
        [noise(3, 4, 1)],
    )


def test_a_rank_that_the_operator_cannot_take_fails_in_the_run():
    graph = agreeing(file_of("a = Squeeze (x)", "y = InstanceNormalization (a, v, v)"), [noise(2, 4, 5)])
    with pytest.raises(nnsched.BadDataError, match="InstanceNormalization"):
        run_graph(graph, [noise(1, 4, 1)])


@pytest.mark.parametrize("kind", ["Mean", "Max", "L2", "LogSumExp"])
@pytest.mark.parametrize("attributes", ["", "<keepdims = 0>", "<axes = [-1]>"])
def test_a_reduced_scalar_stays_one(kind, attributes):
    file = onnx_file(f"(float x) => (y) {{ y = Reduce{kind} {attributes} (x) }}")
    assert_gives(file, ([np.array(2, np.float32)], [np.array(2, np.float32)]))
