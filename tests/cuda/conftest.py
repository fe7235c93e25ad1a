import importlib

import pytest

from tests.data import needs


@pytest.fixture
def doubles():
    """The module, which cannot be imported without the `cuda` extra."""
    needs("numba_cuda")
    return importlib.import_module("tests.cuda.double")


@pytest.fixture
def emulated(doubles):
    with doubles.emulated() as pair:
        yield pair


@pytest.fixture
def device(emulated):
    return emulated[0]


@pytest.fixture
def gpu(emulated):
    return emulated[1]
