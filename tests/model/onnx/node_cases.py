"""The onnx package's own node cases, and what becomes of each."""

import functools
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper

import nnsched
from nnsched.ops.reference import run_graph

REFUSAL = "it needs what nnsched does not support: "


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of them overflow on purpose.
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def on_reference(model, inputs):
    return run_graph(model.graph, inputs)


def refusal(case, run=on_reference):
    """What the case needs that nnsched lacks, or None once it has run and given the right answer."""
    try:
        model = nnsched.load(case.model.SerializeToString())
    except nnsched.BadDataError as error:
        if REFUSAL not in str(error):
            raise
        return str(error).partition(REFUSAL)[2]
    for inputs, expected in case.data_sets:
        for result, wanted in zip(run(model, list(map(_array, inputs))), map(_array, expected), strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=case.atol)
    return None
