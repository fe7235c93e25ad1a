import math

import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor, Tensor
from nnsched.graph.limits import MAX_NESTING, MAX_TENSOR_BYTES
from nnsched.graph.structure import check_extent, check_structure, check_type, in_run_order
from nnsched.graph.types import ChannelScales, Kind, TensorType
from tests.graphs import constant, graph, op, tensor


@pytest.mark.parametrize(
    ("type_", "message"),
    [
        (TensorType(Kind.FLOAT32, (1,) * 9), "rank 9"),
        (TensorType(Kind.FLOAT32, (-1,)), "negative"),
        (TensorType(Kind.FLOAT32, (2**29,)), "bytes"),
        (TensorType(Kind.BOOL, (0, 2**40)), "bytes"),
        (TensorType(Kind.QINT8, ()), "scale"),
        (TensorType(Kind.QINT8, (), math.nan), "scale"),
        (TensorType(Kind.INT32, (), -1.0), "scale"),
        (TensorType(Kind.QINT8, (), 1.0, 128), "zero point"),
        (TensorType(Kind.QSYMM16, (), 1.0, 1), "zero point"),
        (TensorType(Kind.QCHANNEL8, (1,)), "per-channel"),
        (TensorType(Kind.QINT8, (1,), 1.0, channels=ChannelScales(0, (1.0,))), "per-channel"),
        (TensorType(Kind.QCHANNEL8, (1,), channels=ChannelScales(1, (1.0,))), "no axis 1"),
        (TensorType(Kind.QCHANNEL8, (2,), channels=ChannelScales(0, (1.0,))), "1 scales"),
        (TensorType(Kind.QCHANNEL8, (1,), channels=ChannelScales(0, (0.0,))), "positive"),
    ],
)
def test_malformed_types_are_refused(type_, message):
    with pytest.raises(BadDataError, match=message):
        check_type(type_)


def test_the_size_limit_is_exact():
    check_type(TensorType(Kind.BOOL, (MAX_TENSOR_BYTES,)))
    with pytest.raises(BadDataError, match="2,147,483,647 bytes"):
        check_type(TensorType(Kind.BOOL, (MAX_TENSOR_BYTES + 1,)))


@pytest.mark.parametrize(
    ("operation", "inputs", "outputs", "message"),
    [
        (op("ABS", [-1], [2]), [0], [2], r"operation 0 \(ABS\): there is no tensor -1"),
        (op("ABS", [0], [3]), [0], [2], "no tensor 3"),
        (op("ABS", [0], [2]), [], [2], "tensor 0 is read, but nothing"),
        (op("ABS", [2], [2]), [0], [2], "tensor 2 is read, but nothing"),
        (op("TILE", [0], [2], multiples=FromTensor(2)), [0], [2], "tensor 2 is read, but nothing"),
        (op("ABS", [0], [1]), [0], [1], "tensor 1 already has a value"),
        (op("ABS", [0], [2]), [0, 0], [2], "the inputs: tensor 0 already"),
        (op("ABS", [1], [2]), [], [0], "the outputs: tensor 0 is read"),
    ],
)
def test_each_tensor_is_written_once_before_it_is_read(operation, inputs, outputs, message):
    with pytest.raises(BadDataError, match=message):
        check_structure(graph([tensor([1]), constant([1.0]), tensor([1])], [operation], inputs, outputs))


def test_a_constant_must_have_its_type():
    wrong = Tensor(TensorType(Kind.FLOAT32, (2,)), "w\x1b", np.zeros(2))
    with pytest.raises(BadDataError, match=r"tensor 'w\\x1b': its value is float64\[2\]"):
        check_structure(graph([wrong], [], [], [0]))


def test_operations_move_only_as_far_as_their_inputs_require():
    given = [op("C", [2], [3]), op("A", [0], [1]), op("B", [0], [2], size=FromTensor(1)), op("D", [0], [4])]
    assert [each.kind for each in in_run_order(given)] == ["A", "B", "C", "D"]


def test_a_long_chain_is_ordered_without_recursion():
    chain = [op("ABS", [at], [at + 1]) for at in range(5000)]
    assert list(in_run_order(chain[::-1])) == chain


def test_a_cycle_is_refused():
    with pytest.raises(BadDataError, match="cycle"):
        in_run_order([op("ABS", [1], [0]), op("ABS", [0], [1])])


def nested(depth, inner, uses=1):
    for _ in range(depth):
        inner = graph([], [op("WHILE", [], [], body=inner)] * uses, [], [])
    return inner


def test_nesting_is_limited():
    empty = graph([], [], [], [])
    check_extent(nested(MAX_NESTING, empty))
    with pytest.raises(BadDataError, match="nested beyond"):
        check_extent(nested(MAX_NESTING + 1, empty))


def test_a_shared_subgraph_counts_for_each_use():
    with pytest.raises(BadDataError, match="200,000 operations"):
        check_extent(nested(10, graph([], [], [], []), uses=100))
    with pytest.raises(BadDataError, match="1,000,000 tensors"):
        check_extent(nested(2, graph([tensor([])] * 1000, [], [], []), uses=100))
