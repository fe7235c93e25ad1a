import numpy as np
import pytest

import nnsched
from tests.tflite_files import constant, operator, run_litert, subgraph, tensor, write


def spectrum_file(shape, lengths, last="COMPLEX_ABS", *, is_late=False):
    """As TensorFlow writes it, with a reshape between the two."""
    x, y = tensor(shape), tensor([], hasRank=False)
    given = tensor([2], np.int32) if is_late else constant(lengths)
    spectrum, flat = (tensor([], "COMPLEX64", hasRank=False) for _ in range(2))
    operators = [
        operator("RFFT2D", [x, given], [spectrum]),
        operator("RESHAPE", [spectrum, constant([-1, lengths[1] // 2 + 1])], [flat]),
        operator(last, [flat], [y]),
    ]
    return write(subgraph([x, given] if is_late else [x], [y], operators))


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("last", ["COMPLEX_ABS", "REAL", "IMAG"])
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [
        ((5, 1, 400), [1, 512]),
        ((2, 3, 20), [1, 16]),
        ((8, 8), [8, 8]),
        ((2, 2, 5, 9), [4, 16]),
        ((3, 4), [8, 2]),
    ],
)
def test_a_spectrum_is_litert_s(shape, lengths, last, run):
    file, x = spectrum_file(shape, lengths, last), noise(shape)
    np.testing.assert_allclose(run(file, [x])[0], run_litert(file, [x])[0], atol=1e-4, rtol=0, strict=True)


def test_the_lengths_may_be_an_input_and_need_not_be_powers_of_two(run):
    (result,) = run(spectrum_file((4, 9), [3, 10], is_late=True), [x := noise((4, 9)), np.int32([3, 10])])
    np.testing.assert_allclose(result, np.abs(np.fft.rfft2(x, (3, 10))), atol=1e-5)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_magnitudes_neither_overflow_nor_vanish(scale, run):
    (result,) = run(spectrum_file((1, 4), [1, 4]), [np.float32([[3, 4, 0, 0]]) * np.float32(scale)])
    np.testing.assert_allclose(result, np.array([[7, 5, 1]]) * scale, rtol=1e-6)


def test_other_uses_of_complex_numbers_are_refused():
    x, spectrum, doubled, y = (
        tensor([1, 4]),
        tensor([1, 3], "COMPLEX64"),
        tensor([1, 3], "COMPLEX64"),
        tensor([1, 3]),
    )
    first, last = (
        operator("RFFT2D", [x, constant([1, 4])], [spectrum]),
        operator("COMPLEX_ABS", [doubled], [y]),
    )
    for inputs, outputs, operators, message in (
        ([x], [y], [first, operator("ADD", [spectrum, spectrum], [doubled]), last], "ADD of COMPLEX64"),
        ([x], [spectrum], [first], "COMPLEX64 for an input or output"),
        ([doubled], [y], [last], "COMPLEX64 for an input or output"),
        ([x], [y], [operator("REAL", [x], [y])], "takes COMPLEX64 to FLOAT32"),
    ):
        with pytest.raises(nnsched.BadDataError, match=message):
            nnsched.load(write(subgraph(inputs, outputs, operators)))
