import numpy as np
import pytest

from nnsched import ModelBuilder
from nnsched.kernels.cpu import assembler
from nnsched.kernels.simd import target
from tests.kernels.guarded import check, random_values, run_guarded, table_of

LANES = target.current().lanes
FORMS = {
    "complex": (2, {}),
    "inverse": (2, {"inverse": True}),
    "real": (1, {"onesided": True}),
    "to real": (2, {"onesided": True, "inverse": True}),
}


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(assembler, "HANDOVER_CYCLES", 1)


def transform(shape, axis, length, form="real", dtype="float32"):
    b, (parts, attrs) = ModelBuilder(), FORMS[form]
    return b.build(b.dft(b.input("x", (*shape, parts), dtype), axis=axis, length=length, **attrs))


@pytest.mark.parametrize("form", FORMS)
def test_every_short_length(form):
    for length in range(1, 36):
        check(transform((length % 5 + 1, length), 1, length, form))


@pytest.mark.parametrize("signals", [1, LANES, 3 * LANES + 1])
@pytest.mark.parametrize("length", [400, 441, 512, 257, 1021])
def test_signals_are_taken_together(length, signals):
    check(transform((signals, length), 1, length), threads=3)


@pytest.mark.parametrize("length", [2**16, 40961])
def test_a_long_signal_keeps_its_precision(length):
    check(transform((3, length), 1, length, "complex"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [4, 11, 24])
def test_an_inner_axis_is_cut_or_padded(length, form):
    check(transform((3, 9, 2, 3), 1, length, form), threads=3)


def test_float16_is_transformed_in_float32():
    check(transform((3, 60), 1, 60, dtype="float16"))


@pytest.mark.parametrize("length", [20, 22])
def test_a_real_signal_has_exactly_real_ends_and_leaves_its_neighbours_alone(length):
    x = random_values(np.random.default_rng(0), (3, length, 1), "float32")
    x[1] = np.nan
    (spectra,) = run_guarded(table_of(transform((3, length), 1, length)), [x])
    assert np.isfinite(spectra[::2]).all()
    assert not spectra[::2, [0, -1], 1].any()
