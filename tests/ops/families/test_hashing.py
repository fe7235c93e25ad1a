import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.families.hashing import Projection
from tests.ops.operands import level, ones, plain_type, run
from tests.tflite_files import operator, run_litert, subgraph, tensor, write

INT = plain_type(np.int32)
SEEDS = np.random.default_rng(0).normal(size=(6, 9)).astype(np.float32)


def project(projection, data, weights=None, seeds=SEEDS):
    return run("LSH_PROJECTION", seeds, data, weights, to=INT, projection=projection)


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 2, 20)])
@pytest.mark.parametrize(("projection", "litert_type"), [(Projection.SPARSE, 1), (Projection.DENSE, 2)])
@pytest.mark.parametrize("weighted", [False, True])
def test_projections_equal_litert(shape, projection, litert_type, weighted):
    random = np.random.default_rng(1)
    arrays = [SEEDS, random.integers(-(2**31), 2**31, shape, np.int32)]
    arrays += [random.normal(size=shape[0]).astype(np.float32)] * weighted
    actual = project(projection, *arrays[1:])
    inputs, output = [tensor(each.shape, each.dtype) for each in arrays], tensor(actual.shape, np.int32)
    only = operator("LSH_PROJECTION", inputs, [output], "LSHProjectionOptions", type=litert_type)
    np.testing.assert_array_equal(actual, run_litert(write(subgraph(inputs, [output], [only])), arrays)[0])


def test_the_deprecated_projection_has_no_offsets():
    plain = project(Projection.SPARSE_DEPRECATED, [3, 4])
    np.testing.assert_array_equal(plain + np.arange(6) * 512, project(Projection.SPARSE, [3, 4]))


def test_half_seeds_are_hashed_as_float32():
    half = SEEDS.astype(np.float16)
    expected = project(Projection.DENSE, [3, 4], seeds=half.astype(np.float32))
    np.testing.assert_array_equal(project(Projection.DENSE, [3, 4], seeds=half), expected)


def test_levels():
    levels = [level("LSH_PROJECTION", SEEDS, [3, 4], to=INT, projection=each) for each in Projection]
    assert levels == [1, 1, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, [1]), "no projection type 0"),
        ((2, 1), "must have rows"),
        ((2, [1, 2], ones(3)), "weights must have shape"),
        ((3, [1], None, ones(3, 31)), "need 33"),
    ],
)
def test_bad_calls(arguments, message):
    with pytest.raises(BadDataError, match=message):
        project(*arguments)
