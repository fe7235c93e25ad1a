"""The manual's deliberate differences from ONNX Runtime."""

import numpy as np
import pytest

from tests.onnx_files import assert_gives, onnx_file

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        ("y = ReduceMax (x)", np.float32([1, NAN, 2]), np.float32([NAN])),
        ("y = ReduceMin (x)", np.float32([1, NAN, 2]), np.float32([NAN])),
        ("y = ReduceMean (x)", np.float32([]), np.float32([NAN])),
        ("y = Pow (x, half)", np.float32([-INF, 4]), np.float32([NAN, 2])),
        ("y = Cast <to = 3> (x)", np.float32([-INF, 300, NAN]), np.int8([-128, 127, 0])),
        ("z = Sub (x, x) y = Div (x, z)", np.int32([5, -5]), np.int32([0, 0])),
        ("z = Sub (x, x) y = Mod (x, z)", np.int32([5, -5]), np.int32([0, 0])),
    ],
)
def test_a_result_at_an_edge(nodes, given, expected):
    type_ = "float" if given.dtype == np.float32 else "int32"
    assert_gives(
        onnx_file(f"({type_}[N] x) => (y) {{ {nodes} }}", half=np.float32(0.5)), ([given], [expected])
    )


def test_a_spelt_out_normalisation_does_not_overflow():
    nodes = """
        m = ReduceMean <axes = [-1]> (x) c = Sub (x, m) s = Mul (c, c) v = ReduceMean <axes = [-1]> (s)
        e = Add (v, epsilon) d = Sqrt (e) y = Div (c, d)
    """
    file = onnx_file(f"(float16[1, 2] x) => (y) {{ {nodes} }}", epsilon=np.float16(1e-3))
    assert_gives(file, ([np.float16([[300, -300]])], [np.float16([[1, -1]])]))
