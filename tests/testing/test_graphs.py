import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.ops.calls import feature_level
from nnsched.ops.reference import run_graph
from nnsched.testing import random_graph


def test_a_seed_always_gives_the_same_graph():
    def results(seed):
        model, inputs = random_graph(seed)
        return [result.tobytes() for result in run_graph(model.graph, inputs)]

    assert results(5) == results(5) != results(9)


def test_graphs_are_varied_tame_and_within_nnapi():
    kinds, dtypes, varying = set(), set(), []
    for seed in range(80):
        model, inputs = random_graph(seed, layers=40 if seed < 4 else 8)
        assert all(feature_level(model.graph, operation) for operation in model.graph.operations)
        kinds.update(operation.kind for operation in model.graph.operations)
        for result in run_graph(model.graph, inputs):
            dtypes.add(result.dtype.name)
            varying.append(result.min() < result.max())
            assert result.dtype != np.float32 or np.abs(result).max() < 100
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D", "TRANSPOSE_CONV_2D", "SPLIT"} < kinds
    assert len(kinds) > 30
    assert dtypes == {"float32", "uint8", "int8"}
    assert np.mean(varying) > 0.9


def test_the_type_can_be_chosen():
    assert random_graph(0, dtype="int8").inputs[0].dtype == np.int8
    with pytest.raises(BadDataError, match="not int32"):
        random_graph(0, dtype=np.int32)
