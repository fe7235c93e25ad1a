from dataclasses import replace

import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor
from nnsched.graph.types import Kind
from nnsched.ops.calls import feature_level, work
from nnsched.ops.inference import checked
from nnsched.ops.registry import signatures
from tests.graphs import graph, op, tensor


def alone(operation):
    """Tensor 0 is the output, and the others are inputs."""
    tensors = [tensor(None), tensor([2, 3]), tensor([2], Kind.INT32), tensor([2], Kind.INT64), tensor(None)]
    return checked(graph(tensors, [operation], [1, 2, 3, 4], [0]))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (op("SHUFFLE", [1], [0]), "no operation called 'SHUFFLE'"),
        (op("RESHAPE", [1, 1], [0], shape=(6,)), "takes 1 inputs"),
        (op("RESHAPE", [], [0], shape=(6,)), "input cannot be omitted"),
        (op("RESHAPE", [2], [0], shape=(2,)), r"does not take \(int32\) to \(float32\)"),
        (op("RESHAPE", [1], [0]), "needs shape"),
        (op("RESHAPE", [1], [0], shape=(6,), axis=0), "no attribute 'axis'; it has: shape"),
        (op("RESHAPE", [1], [0], shape=(6.0,)), "shape must be a tensor of integers"),
        (op("RESHAPE", [1], [0], shape=FromTensor(1)), r"comes from float32\[2, 3\]"),
        (op("EXPAND_DIMS", [1], [0], axis=FromTensor(2)), r"comes from int32\[2\]"),
        (op("TOPK_V2", [1], [0], k=1), "cannot have 1 outputs"),
        (op("SPACE_TO_DEPTH", [1], [0], block_size=1), "must have rank 4"),
    ],
)
def test_a_call_that_breaks_its_signature_is_refused_by_name(operation, message):
    with pytest.raises(BadDataError, match=rf"operation 0 \({operation.kind}\): .*{message}"):
        alone(operation)


def level(model):
    found = feature_level(model, model.operations[0])
    return found and found.ordinal


def test_the_level_rises_with_relaxation_and_unknown_ranks():
    plain = alone(op("RESHAPE", [1], [0], shape=(6,)))
    assert level(plain) == 1
    assert level(replace(plain, relaxed=True)) == 2
    assert level(alone(op("RESHAPE", [4], [0], shape=(6,)))) == 3


def test_nnapi_takes_no_attribute_from_a_64_bit_tensor():
    assert [level(alone(op("TILE", [1], [0], multiples=FromTensor(at)))) for at in (2, 3)] == [3, None]


def test_work_is_known_only_with_the_shapes():
    models = [alone(op("TILE", [1], [0], multiples=each)) for each in ((2, 2), FromTensor(2))]
    assert [work(model, model.operations[0]) for model in models] == [24, None]


def test_signatures_refer_only_to_their_own_names():
    for signature in signatures().values():
        known = {*signature.input_names, *signature.attrs}
        assert len(known) == len(signature.input_names) + len(signature.attrs), signature.name
        assert {name for form in signature.forms for name in form.operands.split()} <= known, signature.name
        assert {*signature.ranks, *signature.nnapi_scalars} <= {*signature.input_names, "output"}, (
            signature.name
        )
