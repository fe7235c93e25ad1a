import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.graph.graph import FromTensor
from nnsched.graph.types import Kind
from nnsched.model.builder import ModelBuilder
from nnsched.ops.reference import run_graph


def run(model, *inputs):
    return [result.tolist() for result in run_graph(model.graph, [np.asarray(each) for each in inputs])]


def floats(*values):
    return np.array(values, np.float32)


def names(graph, indices):
    return [graph.tensors[index].name for index in indices]


def test_a_convolution_in_three_lines():
    b = ModelBuilder("small", relaxed=True)
    x = b.input("x", (1, 4, 6, 1))
    y = b.conv_2d(x, np.ones((2, 3, 3, 1)), [0, -5], padding="same", stride=(2, 3), activation="relu6")
    model = b.build(y)
    assert (y.shape, y.type.kind, model.name, model.graph.relaxed) == (
        (1, 2, 2, 2),
        Kind.FLOAT32,
        "small",
        True,
    )
    assert run(model, np.ones((1, 4, 6, 1), np.float32)) == [[[[[6, 4], [6, 4]], [[6, 1], [6, 1]]]]]


def test_constants_are_copied():
    b, offsets = ModelBuilder(), floats(1, 2)
    y = b.add(b.input("x", (2,)), offsets)
    offsets[:] = 0
    assert run(b.build(y), floats(10, 20)) == [[11, 22]]


@pytest.mark.parametrize("dtype", ["float32", "float16", np.int32, Kind.INT64])
def test_a_number_takes_the_kind_of_its_partner(dtype):
    b = ModelBuilder()
    x = b.input("x", (1,), dtype)
    y = b.sub(10, second=x)
    assert y.type.kind is x.type.kind
    assert run(b.build(y), np.array([3], x.type.dtype)) == [[7]]


def test_quantised_inputs_constants_and_outputs():
    b = ModelBuilder()
    x = b.input("x", (1, 2), np.int8, scale=0.5, zero_point=-1)
    weights = b.constant([[1.0, 2.0], [0.5, -0.5]], np.int8, scale=[0.25, 0.125])
    y = b.relu(b.fully_connected(x, weights, [8, 0], scale=0.25, zero_point=3))
    assert (weights.type.kind, y.type.quantization) == (Kind.QCHANNEL8, (0.25, 3, None))
    assert run(b.build(y, b.dequantize(y)), np.array([[3, 1]], np.int8)) == [[[23, 5]], [[5, 0.5]]]


def test_outputs_are_named_and_unused_operations_are_dropped():
    b = ModelBuilder()
    x, _ = b.input("x", (4,)), b.input("unused", ())
    b.exp(x)
    left, right = b.split(x, num_splits=2)
    graph = b.build(left, right=right).graph
    assert names(graph, graph.inputs) == ["x", "unused"]
    assert names(graph, graph.outputs) == ["output_0", "right"]
    assert [str(operation.origin) for operation in graph.operations] == ["operation 1 (SPLIT)"]


def test_the_number_of_outputs_is_inferred():
    b = ModelBuilder()
    x = b.input("x", (3, 5))
    assert [part.shape for part in b.unpack(x)] == [(5,)] * 3
    assert [part.shape for part in b.split_v(x, size_splits=[1, -1], axis=1)] == [(3, 1), (3, 4)]


def test_unknown_extents_are_free():
    b = ModelBuilder()
    model = b.build(b.mean(b.input("x", (None, 2)), axes=0))
    assert model.free_axes == ({0},)
    assert run(model, floats([1, 2], [3, 4], [5, 9])) == [[3, 5]]


def test_a_tensor_supplies_an_attribute():
    b = ModelBuilder()
    y = b.reshape(b.input("x", (4,)), shape=b.input("shape", (2,), "int32"))
    model = b.build(y)
    assert isinstance(model.graph.operations[0].attrs["shape"], FromTensor)
    assert run(model, floats(1, 2, 3, 4), np.array([2, 2], np.int32)) == [[[1, 2], [3, 4]]]


def one_step(function):
    b = ModelBuilder()
    return b.build(function(b, b.input("x", (1,))))


def test_branches_and_loops():
    double, negate = one_step(lambda b, x: b.mul(x, 2)), one_step(lambda b, x: b.neg(x))
    b = ModelBuilder()
    x = b.input("x", (1,))
    positive = b.if_(b.less(x, 0), x, then_branch=negate, else_branch=double)
    model = b.build(b.while_(positive, condition=one_step(lambda b, x: b.less(x, 100)), body=double))
    assert run(model, floats(-3)) == [[192]]
    assert run(model, floats(70)) == [[140]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.conv2d(x), "did you mean conv_2d"),
        (lambda b, x: b.add(x, np.ones(5)), r"operation 0 \(ADD\)"),
        (lambda b, x: b.add(x, np.ones(3, np.int32)), r"does not take \(float32, int32\)"),
        (lambda b, x: b.add(x), "second cannot be omitted"),
        (lambda b, x: b.add(x, x, first=x), "first is given twice"),
        (lambda b, x: b.add(x, "one"), "not str"),
        (lambda b, x: b.add(x, [x]), "not a list"),
        (lambda b, x: b.add(x, [[1], [1, 2]]), "equal lengths"),
        (lambda b, x: b.add(x, x, activation="gelu"), "one of none, relu"),
        (lambda b, x: b.add(x, x, activaton=1), "no attribute 'activaton'"),
        (lambda b, x: b.add(x, ModelBuilder().input("x", (3,))), "another builder"),
        (lambda b, x: b.reshape(x, shape=x), "cannot supply"),
        (lambda b, x: b.split(x), "needs num_splits"),
        (lambda b, x: b.split(x, num_splits=10**9), "cannot have"),
        (lambda b, x: b.if_(True, x), "needs then_branch"),
        (lambda b, x: b.quantize(x), "needs scale="),
        (lambda b, x: b.relu(x, scale=0.5), "float32 takes no scale"),
        (lambda b, x: b.max_pool_2d(x, filter=(1, 2, 3)), "a height and a width"),
        (lambda b, x: b.input("x", (1,)), "another input"),
        (lambda b, x: b.input("y", 3), "a shape is a sequence"),
        (lambda b, x: b.input("y", (-1,)), "negative extent"),
        (lambda b, x: b.input("y", (1,), "complex64"), "no tensors of 'complex64'"),
        (lambda b, x: b.constant([300], np.uint8), "do not fit uint8"),
        (lambda b, x: b.build(), "at least one output"),
        (lambda b, x: b.build(x=b.neg(x)), "name of an input"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(mistake, message):
    b = ModelBuilder()
    x = b.input("x", (2, 3))
    with pytest.raises(BadDataError, match=message):
        mistake(b, x)
    assert len(b.build(b.abs(x)).graph.operations) == 1


@pytest.mark.parametrize(
    "join",
    [
        lambda b, x, y: b.concatenation(x, y, axis=0),
        lambda b, x, y: b.concatenation([x, y], axis=0),
        lambda b, x, y: b.concatenation(inputs=(x, [3, 4]), axis=0),
        lambda b, x, y: b.concatenation(b.split(b.concatenation(x, y, axis=0), axis=0, num_splits=4), axis=0),
        lambda b, x, y: b.concatenation([floats(1, 2), y], axis=0),
    ],
)
def test_any_number_of_inputs_may_come_in_one_list(join):
    b = ModelBuilder()
    joined = join(b, b.input("x", (2,)), floats(3, 4))
    assert (joined.shape, joined.dtype, repr(joined)) == ((4,), np.float32, "<Value float32[4]>")
    assert run(b.build(joined), floats(1, 2)) == [[1, 2, 3, 4]]


def test_a_list_of_numbers_is_one_input():
    assert ModelBuilder().pack([1.0, 2.0], axis=0).shape == (1, 2)


def test_operations_can_be_looked_up():
    b = ModelBuilder()
    assert {"build", "conv_2d", "if_"} <= set(dir(b))
    usage = "fully_connected(input, weights, bias=None, *, activation='none', keep_dims=False)"
    assert b.fully_connected.__doc__ == usage
    assert b.if_.__doc__ == "if_(condition, *values, then_branch, else_branch)"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.add([x, x]), r"not a list of them: add\(first, second"),
        (lambda b, x: b.concatenation([x, x], 0), r"concatenation\(\*inputs, axis"),
        (lambda b, x: b.reshape(x, (2, 1)), r"goes by name: reshape\(input, \*, shape"),
        (lambda b, x: b.sigmoid(x), "did you mean logistic"),
        (lambda b, x: b.build([x]), r"build\(\*values\)"),
        (lambda b, x: b.build(b.abs(x), output_0=b.neg(x)), "'output_0' is taken"),
        (lambda b, x: b.constant([1.0], "int8", scale=[1], axis="0"), "axis must be an integer"),
        (lambda b, x: ModelBuilder(None), "a model needs a name"),
    ],
)
def test_habits_from_other_libraries_get_the_right_spelling(mistake, message):
    b = ModelBuilder()
    with pytest.raises(BadDataError, match=message):
        mistake(b, b.input("x", (2,)))
