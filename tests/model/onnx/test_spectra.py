"""Fourier transforms as exporters write them: constant options, and signals of any length."""

import numpy as np
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import agreeing, assert_close, noise, onnx_file


def result_of(file, x):
    with nnsched.Runtime() as runtime:
        return runtime.compile_sync(nnsched.load(file)).run_sync(x)[0]


@pytest.mark.parametrize(("onesided", "parts"), [(1, 1), (0, 1), (0, 2)])
@pytest.mark.parametrize("options", ["window", "window, length", '"", length'])
def test_a_short_time_transform(options, onesided, parts):
    text = f"(float[B, L, {parts}] x) => (y) {{ y = STFT <onesided = {onesided}> (x, step, {options}) }}"
    file, x = onnx_file(text, step=3, length=10, window=noise(10)), noise(2, 24, parts)
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j][:parts], 10, 1)[:, ::3]
    spectra = np.fft.fft(frames * (noise(10) if "window" in options else 1))[..., : 6 if onesided else 10]
    assert_close(result_of(file, x), np.stack([spectra.real, spectra.imag], -1, dtype=np.float32))


def test_a_signal_shorter_than_a_frame_is_an_error():
    file = onnx_file("(float[1, L] x) => (y) { y = STFT (x, step, window) }", step=3, window=noise(10))
    assert result_of(file, noise(1, 10)).shape == (1, 1, 6, 2)
    with pytest.raises(nnsched.BadDataError):
        result_of(file, noise(1, 8))


@pytest.mark.parametrize("inverse", [0, 1])
@pytest.mark.parametrize("length", ['""', "length"])
def test_a_transform_cuts_or_pads_to_its_length(length, inverse):
    text = f"(float[B, 3, L, 2] x) => (y) {{ y = DFT <inverse = {inverse}> (x, {length}, axis) }}"
    agreeing(onnx_file(text, 20, length=8, axis=-2), [noise(2, 3, 5, 2)], [noise(1, 3, 12, 2)])


def test_a_one_sided_transform_and_its_inverse_give_the_signal_back():
    file = onnx_file("""(float[2, L, 1] x) => (y) {
        half = DFT <onesided = 1> (x)
        y = DFT <onesided = 1, inverse = 1> (half)
    }""")
    assert_close(run_graph(nnsched.load(file).graph, [noise(2, 14, 1)])[0], noise(2, 14, 1))
