import sys

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor
from nnsched.graph.types import Kind
from nnsched.ops.inference import checked, fold_constants, specialised, with_shapes
from nnsched.ops.reference import run_graph
from tests.graphs import constant, graph, kinds, op, tensor

INTEGERS = tensor(None, Kind.INT32)


def output_shape(model):
    return model.types(model.outputs)[0].shape


def flattening(shape):
    """Reshapes its input to [its first extent, -1] by arithmetic on its shape."""
    operations = [
        op("SHAPE", [0], [1]),
        op("SLICE", [1], [2], begin=(0,), size=(1,)),
        op("CONCATENATION", [2, 3], [4], axis=0),
        op("RESHAPE", [0], [5], shape=FromTensor(4)),
    ]
    tensors = [tensor(shape), INTEGERS, INTEGERS, constant([-1]), INTEGERS, tensor(None)]
    return checked(graph(tensors, operations, [0], [5]))


def transposing(declared=None):
    operations = [op("TRANSPOSE", [0], [2], perm=FromTensor(1))]
    return checked(graph([tensor([2, 3, 4]), INTEGERS, tensor(declared)], operations, [0, 1], [2]))


def test_shapes_follow_through_arithmetic_on_shapes():
    model = flattening([2, 3, 4])
    assert output_shape(model) == (2, 12)
    assert output_shape(with_shapes(model, [(5, 3, 1)])) == (5, 3)
    assert output_shape(with_shapes(model, [(None, 3, 4)])) is None
    assert len(model.operations) == 4


def test_specialising_leaves_only_the_work_on_data():
    model = specialised(flattening([None, 3, 4]), [(0, 3, 4)], {})
    assert kinds(model) == ["RESHAPE"]
    assert model.operations[0].attrs == {"shape": (0, -1)}
    assert output_shape(model) == (0, 12)


def test_folding_does_not_fix_the_stored_shape():
    (result,) = run_graph(fold_constants(flattening([2, 3, 4])), [np.ones((5, 2), np.float32)])
    assert result.shape == (5, 2)


def test_a_declared_shape_adds_to_what_is_inferred_and_must_not_contradict_it():
    assert output_shape(transposing([4, None, 2])) == (4, None, 2)
    with pytest.raises(BadDataError, match=r"gives tensor 1 the shape \[2\], not \[3\]"):
        checked(graph([tensor([2]), tensor([3])], [op("ABS", [0], [1])], [0], [1]))


def test_new_input_shapes_are_held_to_the_limits():
    with pytest.raises(BadDataError, match="above the limit"):
        with_shapes(flattening([2, 3]), [(2**20, 2**20)])


@pytest.mark.parametrize(("perm", "shape"), [(np.array([1, 0, 2], np.int32), (3, 2, 4)), (None, (4, 3, 2))])
def test_an_attribute_arrives_at_run_time_or_is_omitted(perm, shape):
    model = transposing()
    assert output_shape(specialised(model, [(2, 3, 4), (3,)], {1: perm})) == shape
    assert run_graph(model, [np.ones((2, 3, 4), np.float32), perm])[0].shape == shape


def test_a_required_input_cannot_be_omitted():
    with pytest.raises(BadDataError, match="input cannot be omitted"):
        specialised(transposing(), [(2, 3, 4), (3,)], {0: None})
    with pytest.raises(BadDataError, match="input cannot be omitted"):
        run_graph(transposing(), [None, None])


def test_a_folded_value_is_a_contiguous_copy():
    data = np.ones((2, 3, 4), np.float32)
    value = specialised(transposing(), [data.shape, (3,)], {0: data, 1: None}).tensors[2].value
    assert value.flags.c_contiguous
    assert not value.flags.writeable
    assert not np.shares_memory(value, data)


def adding_half_weights():
    tensors = [tensor([9000]), constant(np.ones(9000, np.float16)), tensor(None), tensor(None)]
    return graph(tensors, [op("CAST", [1], [2]), op("ADD", [0, 2], [3])], [0], [3])


def test_large_weights_are_folded_and_their_source_dropped():
    folded = fold_constants(checked(adding_half_weights()))
    assert kinds(folded) == ["ADD"]
    assert [each.value.dtype for each in folded.tensors if each.value is not None] == [np.float32]


def test_subgraphs_are_folded_and_stay_shared():
    branch = adding_half_weights()
    choice = op("IF", [0, 1], [2], then_branch=branch, else_branch=branch)
    model = graph([tensor([1], Kind.BOOL), tensor([9000]), tensor(None)], [choice], [0, 1], [2])
    first, second = fold_constants(checked(model)).operations[0].subgraphs
    assert first is second
    assert kinds(first) == ["ADD"]


def test_folding_does_not_let_constants_swell():
    filling = graph([constant(1.0), tensor(None)], [op("FILL", [0], [1], shape=(2**28,))], [], [1])
    assert kinds(fold_constants(checked(filling))) == ["FILL"]
    doublings = [op("CONCATENATION", [at, at], [at + 1], axis=0) for at in range(24)]
    folded = fold_constants(checked(graph([constant([1.0]), *[tensor(None)] * 24], doublings, [], [24])))
    assert sum(each.value.size for each in folded.tensors if each.value is not None) <= 4096


def count_lines(function, *arguments):
    """A measure of time that does not depend on the machine."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function(*arguments)
    finally:
        sys.settrace(previous)
    return lines


def chain(length):
    return graph(
        [tensor([2])] * (length + 1), [op("ABS", [at], [at + 1]) for at in range(length)], [0], [length]
    )


def fan(width):
    operations = [op("UNPACK", [0], range(2, width + 2)), op("PACK", range(2, width + 2), [1])]
    return graph([tensor([width, 2]), *[tensor(None)] * (width + 1)], operations, [0], [1])


@pytest.mark.parametrize("make", [chain, fan])
def test_the_work_is_linear_in_the_graph(make):
    def prepare_and_run(model):
        shape = model.tensors[0].type.shape
        run_graph(specialised(fold_constants(checked(model)), [shape], {}), [np.ones(shape, np.float32)])

    prepare_and_run(make(2))
    assert count_lines(prepare_and_run, make(300)) <= 10.5 * count_lines(prepare_and_run, make(30))
