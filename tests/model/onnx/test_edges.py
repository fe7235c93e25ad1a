"""Operators at the ends of their ranges, and in their oldest forms."""

import itertools

import numpy as np
import pytest

from tests.onnx_files import agreeing, agreeing_on_the_cpu, noise, onnx_file

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("call", "opset"),
    [("(x, low, high)", 17), ("(x, zero)", 17), ("(x, , zero)", 17), ("(x)", 17), ("<min = 0.0> (x)", 9)],
)
def test_clip_lets_no_infinity_through(call, opset):
    file = onnx_file(
        f"(float[5] x) => (y) {{ y = Clip {call} }}", opset, low=-LARGEST, high=LARGEST, zero=np.float32(0)
    )
    agreeing_on_the_cpu(file, [np.float32([np.inf, -np.inf, np.nan, 1, -1])])


@pytest.mark.parametrize("extent", ["5", "N"])
def test_a_slice_clamps_its_bounds_in_either_direction(extent):
    text = f"(float[2, {extent}] x {{}}) => (y) {{{{ y = Slice (x, start, end, axis, step) }}}}"
    late = onnx_file(text.format(", int64[1] start, int64[1] end, int64[1] step"), axis=[-1])
    cases = list(itertools.product((-(2**63), -7, -5, -2, 9), (-(2**63), -6, 1, 7), (-2, 1)))
    agreeing(late, *([noise(2, 5), *np.int64(each)[:, None]] for each in cases))
    for start, end, step in cases:
        agreeing(onnx_file(text.format(""), start=[start], end=[end], step=[step], axis=[-1]), [noise(2, 5)])


def test_a_run_may_choose_how_many_axes_a_slice_cuts():
    file = onnx_file("(float[3, 5] x, int64[K] start, int64[K] end) => (y) { y = Slice (x, start, end) }")
    bounds = np.int64([[1], [3]]), np.int64([[0, -4], [2, 9]])
    agreeing_on_the_cpu(file, *([noise(3, 5), *each] for each in bounds))


@pytest.mark.parametrize("options", ["sorted = 1", "sorted = 0", "axis = 0", "axis = -1, sorted = 0"])
def test_unique_takes_open_extents(options):
    file = onnx_file(f"(float[N, M, K] x) => (y, a, b, c) {{ y, a, b, c = Unique <{options}> (x) }}")
    agreeing_on_the_cpu(file, *([np.round(noise(*shape))] for shape in [(12, 2, 1), (1, 2, 11), (1, 1, 1)]))


def test_an_empty_tensor_keeps_its_open_extents():
    """The CPU has no sizes to work out for the scatter, but must still note those of its arguments."""
    nodes = "a = Neg (x) y = ScatterElements <axis = -1> (a, i, a)"
    file = onnx_file(f"(float[A, N, 0] x, int64[A, N, 0] i) => (y) {{ {nodes} }}")
    agreeing_on_the_cpu(file, *([noise(2, n, 0), np.zeros((2, n, 0), np.int64)] for n in (5, 3)))


def test_determinants_of_a_batch():
    file = onnx_file("(float[N, K, K] x) => (y) { d = Det (x) y = Transpose (d) }")
    agreeing_on_the_cpu(file, [noise(2, 3, 3)], [np.ones((1, 4, 4), np.float32)])


@pytest.mark.parametrize("scales", [(0.6, 0.6), (0.5, 2), (1.7, 0.3), (2, 2)])
def test_the_first_resize_rounds_up_where_it_shrinks(scales):
    x, scales = noise(1, 2, 5, 7), np.float32([1, 1, *scales])
    agreeing(onnx_file("(float[1, 2, H, W] x) => (y) { y = Resize (x, s) }", 10, s=scales), [x])
    late = onnx_file("(int32[1, 2, 5, 7] x, float[4] s) => (y) { y = Resize (x, s) }", 10)
    agreeing(late, [np.int32(x * 99), scales])


@pytest.mark.parametrize(("spatial", "shape"), [(0, (3, 2, 2)), (1, (3,))])
def test_batch_normalisation_in_opset_7(spatial, shape):
    text = f"(float[N, 3, 2, 2] x) => (y) {{ y = BatchNormalization <spatial = {spatial}> (x, a, b, a, v) }}"
    file = onnx_file(text, 7, a=noise(*shape), b=noise(*shape) + 1, v=noise(*shape) + 2)
    agreeing_on_the_cpu(file, [noise(2, 3, 2, 2)])
