"""Each format's way with a number that lies halfway between two steps, on every device."""

import importlib

import numpy as np
import pytest

import nnsched
from nnsched.devices import CpuDevice, ReferenceDevice
from tests.data import needs
from tests.onnx_files import onnx_file, session_of
from tests.tflite_files import operator, run_litert, subgraph, tensor, write

SCALES = np.float32([2, 0.1, 2 / 255])


@pytest.fixture(params=["reference", "cpu", "cuda"])
def run(request):
    def run_on(device, source, *inputs):
        with nnsched.Runtime([device, CpuDevice()] if request.param == "cuda" else [device]) as runtime:
            return runtime.compile_sync(source, placement="android").run_sync(*inputs)[0]

    if request.param == "cuda":
        needs("numba_cuda")
        with importlib.import_module("tests.cuda.double").emulated() as (device, gpu):
            yield lambda *given: run_on(device, *given)
            assert gpu.kernels
    else:
        yield lambda *given: run_on(CpuDevice() if request.param == "cpu" else ReferenceDevice(), *given)


def about_ties(scale):
    ties = (np.arange(-140, 140, dtype=np.float32) + 0.5) * scale
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("zero", [np.uint8(101), np.int8(-3)])
def test_quantize_linear(run, scale, zero):
    x = about_ties(scale)
    text = f"(float[840] x) => ({zero.dtype}[840] y) {{ y = QuantizeLinear (x, scale, zero) }}"
    file = onnx_file(text, scale=scale, zero=zero)
    np.testing.assert_array_equal(run(nnsched.load(file), x), session_of(file).run(None, {"x": x})[0])


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -3), (np.int16, 0)])
def test_literts_quantize(run, scale, dtype, zero):
    real, x, y = about_ties(scale), tensor([840]), tensor([840], dtype, scale, zero)
    file = write(subgraph([x], [y], [operator("QUANTIZE", [x], [y])]))
    (expected,) = run_litert(file, [real], reference=False)
    np.testing.assert_array_equal(run(nnsched.load(file), real), expected)


@pytest.mark.parametrize(
    ("middle", "exact"),
    [
        ("Identity (real)", lambda x: x),
        ("Add (real, ones)", lambda x: x + 1),
        ("MatMul (real, identity)", lambda x: x),
        ("ReduceMean <axes = [0]> (real)", lambda x: x),
    ],
)
def test_an_operator_in_8_bits_rounds_as_the_quantize_linear_after_it(run, middle, exact):
    text = f"""(int8[1, 16] x) => (int8[1, 16] y) {{
        real = DequantizeLinear (x, one, zero)
        ones = DequantizeLinear (stored_ones, one, zero)
        identity = DequantizeLinear (stored_identity, one, zero)
        middle = {middle}
        y = QuantizeLinear (middle, two, odd)
    }}"""
    stored = {"stored_ones": np.ones(16, np.int8), "stored_identity": np.eye(16, dtype=np.int8)}
    file = onnx_file(text, one=np.float32(1), two=np.float32(2), zero=np.int8(0), odd=np.int8(3), **stored)
    x = np.arange(-8, 8, dtype=np.int8).reshape(1, 16)
    np.testing.assert_array_equal(run(nnsched.load(file), x), np.rint(exact(x) / 2) + 3)


def test_nnapi_rounds_halves_away_from_zero(run):
    b = nnsched.ModelBuilder()
    model = b.build(b.quantize(b.input("x", (5,), "float32"), dtype="int8", scale=2.0))
    assert run(model, np.float32([-5, -1, 0.99999994, 1, 5])).tolist() == [-3, -1, 0, 1, 3]
