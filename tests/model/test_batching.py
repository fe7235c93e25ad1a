import numpy as np
import pytest

import nnsched
from nnsched.ops.reference import run_graph
from tests.tflite_files import constant, operator, subgraph, tensor, write


def chain(*steps):
    """The graph of a file that applies these operators in turn to an input of [1, 3, 4]."""
    flow = [tensor([1, 3, 4]), *(tensor([]) for _ in steps)]
    operators = [
        operator(name, [source, *map(constant, constants)], [target])
        for (name, *constants), source, target in zip(steps, flow, flow[1:], strict=False)
    ]
    return nnsched.load(write(subgraph(flow[:1], flow[-1:], operators))).graph


SAMPLES = np.random.default_rng(0).random((3, 1, 3, 4), np.float32)


@pytest.mark.parametrize(
    "steps",
    [
        [("RESHAPE", [1, 12])],
        [("RESHAPE", [1, -1, 2])],
        [("RESHAPE", [3, 4]), ("FULLY_CONNECTED", np.ones((2, 4), np.float32)), ("RESHAPE", [1, 3, 2])],
        [("TRANSPOSE", [1, 0, 2]), ("SUM", [0]), ("RESHAPE", [1, 2, 2])],
    ],
)
def test_a_frozen_batch_is_freed(steps):
    graph = chain(*steps)
    alone = np.concatenate([run_graph(graph, [sample])[0] for sample in SAMPLES])
    np.testing.assert_allclose(run_graph(graph, [np.concatenate(SAMPLES)])[0], alone, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "steps",
    [
        [("TRANSPOSE", [1, 0, 2]), ("RESHAPE", [1, 12])],
        [("RESHAPE", [3, 4]), ("SUM", [0])],
        [("RESHAPE", [3, 4]), ("GATHER", [1])],
        [("RESHAPE", [3, 4]), ("CUMSUM", 0)],
        [("RESHAPE", [3, 4]), ("TILE", [2, 1]), ("RESHAPE", [1, 24])],
        [("RESHAPE", [3, 4]), ("STRIDED_SLICE", [99, 0], [-99, 4], [-1, 1])],
        [("RESHAPE", [12]), ("SOFTMAX",)],
    ],
)
def test_a_batch_that_would_mix_its_samples_stays_an_error(steps):
    graph = chain(*steps)
    with pytest.raises(nnsched.BadDataError, match=r"RESHAPE.*cannot have the shape"):
        run_graph(graph, [np.concatenate(SAMPLES)])
