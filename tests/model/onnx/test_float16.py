"""An operator on float16 gives what it gives on float32, rounded once, even if it takes several steps."""

import numpy as np
import pytest

from tests.onnx_files import assert_gives, noise, onnx_file, session_of

ONES = np.ones(4)
LARGE, OFFSET, TINY = noise(2, 4, 3, 3) * 3000, noise(2, 4, 3, 3) * 3 + 500, noise(2, 4, 3, 3) * 1e-4
CASES = [
    ("ReduceL2 <axes = [1]> (x)", 17, LARGE, {}),
    ("ReduceL2 <axes = [1]> (x)", 17, TINY, {}),
    ("ReduceLogSum <axes = [1, 2]> (x)", 17, np.abs(LARGE) * 20, {}),
    ("LpNormalization <axis = 1> (x)", 17, LARGE, {}),
    ("GlobalLpPool (x)", 17, LARGE, {}),
    ("LpPool <kernel_shape = [2, 2]> (x)", 18, LARGE, {}),
    ("BatchNormalization (x, a, a, m, v)", 17, OFFSET, {"a": ONES, "m": ONES * 500, "v": ONES * 3}),
    ("InstanceNormalization (x, a, a)", 17, LARGE, {"a": ONES}),
    ("GroupNormalization <num_groups = 2> (x, a, a)", 21, LARGE, {"a": ONES}),
    ("RMSNormalization (x, a)", 23, LARGE, {"a": ONES[:3]}),
    ("MeanVarianceNormalization (x)", 17, LARGE, {}),
    ("Mean (x, x, x)", 17, LARGE * 20, {}),
    ("Sum (x, x, a)", 17, np.abs(LARGE) * 20, {"a": np.full(3, -6e4)}),
    ("Gemm <alpha = 0.001> (x, w)", 17, LARGE[0, 0], {"w": noise(3, 3) * 100}),
    ('Einsum <equation = "ab,bc,cd->ad"> (x, x, w)', 17, LARGE[0, 0], {"w": noise(3, 3) * 1e-3}),
]


@pytest.mark.parametrize(("call", "opset", "x", "weights"), CASES, ids=[each[0].split()[0] for each in CASES])
def test_no_step_overflows_or_cancels(call, opset, x, weights):
    def file(type_, dtype):
        stored = {name: np.float16(each).astype(dtype) for name, each in weights.items()}
        return onnx_file(f"({type_}{list(x.shape)} x) => (y) {{ y = {call} }}", opset, **stored)

    x = np.float16(x)
    (expected,) = session_of(file("float", np.float32)).run(None, {"x": np.float32(x)})
    assert np.isfinite(np.float16(expected)).all()
    tolerance = 1e-3 * min(1, np.abs(expected).max() * 10)
    assert_gives(file("float16", np.float16), ([x], [np.float16(expected)]), tolerance=tolerance)


def test_a_large_mean_does_not_swamp_the_variance():
    x = np.float64(np.float32(OFFSET * 10))
    expected = (x - x.mean((0, 2, 3), keepdims=True)) / x.std((0, 2, 3), keepdims=True)
    file = onnx_file("(float[2, 4, 3, 3] x) => (y) { y = MeanVarianceNormalization (x) }")
    assert_gives(file, ([np.float32(x)], [np.float32(expected)]))
