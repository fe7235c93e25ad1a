"""What has a kernel for float32 alone still runs natively on float16."""

import numpy as np
import pytest

import nnsched
from nnsched import ModelBuilder
from nnsched.kernels.simd import target
from tests.kernels.guarded import check
from tests.onnx_files import kinds_in, noise, onnx_file

pytestmark = pytest.mark.skipif(not target.current().has_float16, reason="the processor cannot convert it")


def test_a_transformers_layer():
    b = ModelBuilder()
    x, mask = b.input("x", (2, 9, 192), "float16"), b.input("mask", (2, 1, 1, 9), "float16")
    normal = b.layer_normalization(x, np.float16(noise(192)), np.float16(noise(192)))
    query = b.fully_connected(normal, weights := np.float16(noise(192, 192) / 8), keep_dims=True)
    table = check(b.build(b.attention(query, normal, x, mask, heads=3, scale=0.125)))
    assert sum(each.data.nbytes for each in table.code.constants) < 1.2 * weights.nbytes


def test_weights_that_arrive_at_run_time():
    b = ModelBuilder()
    check(b.build(b.fully_connected(b.input("x", (3, 20), "float16"), b.input("w", (7, 20), "float16"))))


@pytest.mark.parametrize(("root", "is_gelu"), [(2**0.5, True), (1.41, False)])
def test_gelu_is_recognised_with_its_constants_rounded(root, is_gelu):
    nodes = "a = Div (x, r) e = Erf (a) s = Add (e, one) p = Mul (x, s) y = Mul (p, half)"
    text = f"(float16[4] x) => (y) {{ {nodes} }}"
    source = onnx_file(text, r=np.float16(root), one=np.float16(1), half=np.float16(0.5))
    assert (kinds_in(nnsched.load(source).graph) == {"GELU": 1}) == is_gelu
