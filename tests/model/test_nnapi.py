from dataclasses import replace

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor
from nnsched.model.nnapi import Operand, PositionalOperation, graph_from_nnapi
from nnsched.ops.reference import run_graph

FLOATS = Operand("TENSOR_FLOAT32", (2,))
UNKNOWN = Operand("TENSOR_FLOAT32")


def int32(value):
    return Operand("INT32", value=np.int32(value).tobytes())


def single(kind, *operands, inputs=(0,)):
    """A model of one operation, whose last operand is the output."""
    last = len(operands) - 1
    return graph_from_nnapi(
        operands, [PositionalOperation(kind, tuple(range(last)), (last,))], inputs, [last]
    )


def test_positional_scalars_become_attributes_around_any_number_of_inputs():
    for model in (
        single("CONCATENATION", FLOATS, FLOATS, int32(0), UNKNOWN, inputs=(0, 1)),
        single("PACK", int32(0), FLOATS, FLOATS, UNKNOWN, inputs=(1, 2)),
    ):
        assert (model.operations[0].inputs, model.operations[0].attrs) == (model.inputs, {"axis": 0})


def test_an_argument_may_be_an_input_or_omitted():
    axes = Operand("TENSOR_INT32", (1,))
    assert single("SQUEEZE", FLOATS, axes, UNKNOWN, inputs=(0, 1)).operations[0].attrs == {
        "axes": FromTensor(1)
    }
    assert single("SQUEEZE", FLOATS, replace(axes, omitted=True), UNKNOWN).operations[0].attrs == {}


def test_a_dimension_of_zero_is_unknown():
    model = single("ABS", Operand("TENSOR_FLOAT32", (0, 2)), UNKNOWN)
    assert [each.type.shape for each in model.tensors] == [(None, 2), None]


def test_any_byte_but_zero_is_true():
    booleans = Operand("TENSOR_BOOL8", (3,))
    model = single("EQUAL", booleans, replace(booleans, value=b"\x00\x01\x80"), booleans)
    assert run_graph(model, [np.ones(3, bool)])[0].tolist() == [False, True, True]


def test_operations_are_put_in_order_and_keep_their_numbers():
    operations = [PositionalOperation("NEG", (1,), (2,)), PositionalOperation("ABS", (0,), (1,))]
    model = graph_from_nnapi([FLOATS] * 3, operations, [0], [2], relaxed=True)
    assert [str(each.origin) for each in model.operations] == ["operation 1 (ABS)", "operation 0 (NEG)"]
    assert model.relaxed


@pytest.mark.parametrize(
    ("kind", "operands", "message"),
    [
        ("ADD", [FLOATS, FLOATS], r"no form of it that takes \(TENSOR_FLOAT32\)"),
        ("ABS", [Operand("FLOAT32"), FLOATS], "no form"),
        ("EXPAND_DIMS", [FLOATS, Operand("FLOAT32", value=bytes(4)), UNKNOWN], "no form"),
        ("ZEROS_LIKE", [FLOATS, FLOATS], "no form"),
        ("ABS", [FLOATS, Operand("FLOAT32")], "an output cannot be FLOAT32"),
        ("ABS", [FLOATS, replace(FLOATS, omitted=True)], "cannot be written"),
        ("ABS", [FLOATS, replace(FLOATS, value=bytes(8))], "already has a value"),
        ("ABS", [Operand("TENSOR_FLOAT64"), FLOATS], "operand 0: there is no tensor type"),
        ("ABS", [replace(FLOATS, scale=1.0), FLOATS], "cannot have a scale"),
        ("ABS", [Operand("INT32", (1,)), FLOATS], "cannot have dimensions"),
        ("POW", [FLOATS, replace(FLOATS, value=bytes(7)), FLOATS], "takes 8 bytes, not 7"),
        ("POW", [FLOATS, replace(UNKNOWN, value=bytes(8)), FLOATS], "needs a known shape"),
        ("POW", [FLOATS, FLOATS, FLOATS], "nothing gives it a value"),
        ("POW", [FLOATS, replace(FLOATS, omitted=True), FLOATS], "cannot be omitted"),
        (
            "CONCATENATION",
            [Operand("TENSOR_INT32", (2,)), int32(0), Operand("TENSOR_INT32")],
            "does not allow",
        ),
        ("CONCATENATION", [Operand("TENSOR_FLOAT32", (1,) * 5), int32(0), UNKNOWN], "does not allow"),
    ],
)
def test_an_invalid_operation_is_refused(kind, operands, message):
    with pytest.raises(BadDataError, match=message):
        single(kind, *operands)


@pytest.mark.parametrize(
    ("reads", "inputs", "outputs", "message"),
    [
        ((3,), [0], [1], "no operand 3"),
        ((-1,), [0], [1], "no operand -1"),
        ((0,), [0, 7], [1], "no tensor 7"),
        ((0,), [0], [0], "must all differ"),
        ((0,), [0], [1, 2], "operand 2 is constant"),
    ],
)
def test_bad_indices_are_refused(reads, inputs, outputs, message):
    operands = [FLOATS, FLOATS, replace(FLOATS, value=bytes(8))]
    with pytest.raises(BadDataError, match=message):
        graph_from_nnapi(operands, [PositionalOperation("ABS", reads, (1,))], inputs, outputs)


def test_a_subgraph_must_be_set_and_take_the_shapes_that_it_is_given():
    def choose(branch, data):
        return single("IF", Operand("TENSOR_BOOL8", (1,)), branch, branch, data, UNKNOWN, inputs=(0, 3))

    branch = Operand("MODEL", value=single("ABS", FLOATS, FLOATS))
    assert choose(branch, FLOATS).tensors[4].type.shape == (2,)
    with pytest.raises(BadDataError, match=r"takes float32\[2\] is given float32\[3\]"):
        choose(branch, Operand("TENSOR_FLOAT32", (3,)))
    with pytest.raises(BadDataError, match=r"operation 0 \(IF\)"):
        choose(Operand("MODEL"), FLOATS)
