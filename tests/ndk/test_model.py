import numpy as np
import pytest

from tests.ndk.client import (
    OK,
    D,
    S,
    ask,
    call,
    code_of,
    counted,
    device_named,
    do,
    listed,
    operand,
    refusal,
    scales,
    shared,
)
from tests.ndk.models import (
    X,
    compilation_of,
    compiled,
    connect,
    finished,
    memory_for,
    model_with,
    ready,
    unary,
)

pytestmark = pytest.mark.usefixtures("drivers")

PER_CHANNEL, QUINT8 = "TENSOR_QUANT8_SYMM_PER_CHANNEL", "TENSOR_QUANT8_ASYMM"


def invalid_model():
    model = model_with()
    assert call("Model_finish", model) == D
    return model


@pytest.mark.parametrize("closed", [lambda: finished(unary()), invalid_model])
def test_a_model_cannot_change_once_it_is_finished_or_invalid(closed):
    model = closed()
    calls = {
        "addOperand": [operand(4)],
        "setOperandValue": [0, X, 16],
        "setOperandValueFromMemory": [0, shared(X)[0], 0, 16],
        "setOperandValueFromModel": [0, finished(unary())],
        "setOperandSymmPerChannelQuantParams": [0, scales(0, 1)],
        "addOperation": [code_of("NEG"), *counted([0]), *counted([1])],
        "identifyInputsAndOutputs": [*counted([0]), *counted([1])],
        "relaxComputationFloat32toFloat16": [True],
        "finish": [],
    }
    assert {name: call(f"Model_{name}", model, *rest) for name, rest in calls.items()} == dict.fromkeys(
        calls, S
    )


@pytest.mark.parametrize("index", [-1, 2])
def test_a_bad_index_is_refused(index):
    model = unary()
    assert call("Model_setOperandValue", model, index, X, 16) == D
    assert call("Model_setOperandValueFromMemory", model, index, shared(X)[0], 0, 16) == D
    assert call("Model_setOperandValueFromModel", model, index, finished(unary())) == D
    assert call("Model_setOperandSymmPerChannelQuantParams", model, index, scales(0, 1)) == D
    for lists in ([index], [1]), ([0], [index]):
        assert call("Model_addOperation", model, code_of("NEG"), *counted(lists[0]), *counted(lists[1])) == D
        assert call("Model_identifyInputsAndOutputs", model, *counted(lists[0]), *counted(lists[1])) == D
    assert call("Model_finish", model) == OK


@pytest.mark.parametrize(
    "bad",
    [
        operand(1, type=16),
        operand(1, type=-1),
        operand(1, type="INT32"),
        operand(1, type="MODEL"),
        operand(*[1] * 9),
        operand(2**16, 2**16),
        operand(1, scale=1),
        operand(1, type="TENSOR_INT32", zero_point=1),
        operand(1, type=QUINT8),
        operand(1, type=QUINT8, scale=float("nan")),
        operand(1, type=QUINT8, scale=1, zero_point=256),
        operand(1, type="TENSOR_QUANT8_SYMM", scale=1, zero_point=1),
        operand(1, type=PER_CHANNEL, scale=1),
    ],
)
def test_a_bad_operand_is_refused(bad):
    assert call("Model_addOperand", model_with(), bad) == D


def test_a_value_needs_a_known_shape_and_its_exact_length():
    model, memory = model_with(operand(4), operand(0), operand(), operand(type="MODEL")), shared(bytes(32))[0]
    for index, length in (0, 12), (0, 20), (0, 0), (0, 2**40), (1, 16), (2, 4), (3, 4):
        assert call("Model_setOperandValue", model, index, X, length) == D
        assert call("Model_setOperandValueFromMemory", model, index, memory, 0, length) == D
    for offset in (20, 2**64 - 8):
        assert call("Model_setOperandValueFromMemory", model, 0, memory, offset, 16) == D
    assert call("Model_setOperandValueFromMemory", model, 0, memory_for(compiled(), "Input"), 0, 16) == D
    assert call("Model_setOperandValueFromMemory", model, 0, memory, 16, 16) == OK


@pytest.mark.parametrize(("rows", "expected"), [(8, 5), (9, 7)])
def test_up_to_128_bytes_are_copied_at_once_and_more_at_the_finish(rows, expected):
    model, values = (
        model_with(operand(4), operand(rows, 4), operand(rows, 4)),
        np.full(rows * 4, 5, np.float32),
    )
    do("Model_setOperandValue", model, 1, values, values.nbytes)
    values[:] = 7
    compilation = compilation_of(connect(model, [("MAXIMUM", [0, 1], [2])], [0], [2]))
    values[:] = 9
    do("Compilation_finish", compilation)
    execution, result = ready(compilation, length=rows * 4)
    do("Execution_compute", execution)
    assert set(result) == {expected}


def test_an_operand_may_be_omitted_after_its_operation_is_added():
    model = model_with(operand(1, 4), operand(0, type="TENSOR_INT32"), operand(4))
    connect(model, [("SQUEEZE", [0, 1], [2])], [0], [2])
    do("Model_setOperandValue", model, 1, None, 0)
    execution, result = ready(compiled(model))
    do("Execution_compute", execution)
    assert result.tolist() == X.tolist()


def test_a_referenced_model_must_be_finished_and_go_to_a_model_operand():
    model = model_with(operand(type="MODEL"), operand(4))
    for index, value, code in (
        (0, unary(), S),
        (0, invalid_model(), S),
        (0, model, S),
        (1, finished(unary()), D),
    ):
        assert call("Model_setOperandValueFromModel", model, index, value) == code


def test_scales_must_fit_their_operand():
    model = model_with(operand(3, 2, type=PER_CHANNEL), operand(2, type=QUINT8, scale=1), operand(2))
    bad = (
        (1, scales(0, 1, 1)),
        (2, scales(0, 1, 1)),
        (0, scales(2, 1)),
        (0, scales(0, 1, 1)),
        (0, scales(1, 1, 0)),
    )
    for index, given in bad:
        assert call("Model_setOperandSymmPerChannelQuantParams", model, index, given) == D
    assert call("Model_setOperandSymmPerChannelQuantParams", model, 0, scales(1, 1, 2)) == OK


@pytest.mark.parametrize(
    ("code", "inputs", "outputs"),
    [
        (106, [0], [1]),
        (-1, [0], [1]),
        ("ADD", [0, 0], [1]),
        ("NEG", [0], []),
        ("NEG", [0], [1, 1]),
        ("NEG", [0], [2]),
        ("RELU", [3], [3]),
        ("CONCATENATION", [], [1]),
        ("WHILE", [4, 4, 0], [1]),
    ],
)
def test_a_bad_operation_is_refused_at_once(code, inputs, outputs):
    integers = operand(4, type="TENSOR_INT32")
    model = model_with(operand(4), operand(4), integers, operand(*[1] * 5), operand(type="MODEL"))
    code = code_of(code) if isinstance(code, str) else code
    assert call("Model_addOperation", model, code, *counted(inputs), *counted(outputs)) == D


@pytest.mark.parametrize(
    ("inputs", "outputs"), [([2], [1]), ([0], [2]), ([0, 0], [1]), ([0], [1, 1]), ([0], [0])]
)
def test_inputs_and_outputs_are_distinct_and_not_constant(inputs, outputs):
    model = model_with(*[operand(4)] * 3)
    do("Model_setOperandValue", model, 2, X, 16)
    assert call("Model_identifyInputsAndOutputs", model, *counted(inputs), *counted(outputs)) == D


@pytest.mark.parametrize(
    ("edges", "outputs"),
    [
        ([], [1]),
        ([(1, 2), (2, 1)], [1]),
        ([(2, 1)], [1]),
        ([(0, 1)], [1]),
        ([(0, 1), (0, 2), (0, 2)], [1]),
        ([(0, 1), (0, 2)], []),
    ],
    ids=["no operation", "cycle", "read but unwritten", "unwritten", "written twice", "no output"],
)
def test_a_model_that_fails_to_finish_is_invalid_for_good(edges, outputs):
    model = connect(model_with(*[operand(4)] * 3), [("NEG", [a], [b]) for a, b in edges], [0], outputs)
    assert [call("Model_finish", model), call("Model_finish", model)] == [D, S]
    assert refusal("Compilation_create", model) == S


def test_shapes_that_do_not_fit_are_found_by_compiling(caplog):
    assert call("Compilation_finish", compilation_of(unary(result=(5,)))) == D
    assert "operation 0 (NEG)" in caplog.text


def supported(model, *names):
    answers = np.full(2, 7, np.uint8)
    do("Model_getSupportedOperationsForDevices", model, *listed(*map(device_named, names)), answers)
    return answers.tolist()


def out_of_order():
    return connect(model_with(*[operand(4)] * 3), [("NEG", [1], [2]), ("RELU", [0], [1])], [0], [2])


def test_support_is_the_union_over_devices_in_the_order_of_insertion():
    model = finished(out_of_order())
    assert supported(model, "hidl-1.0") == [0, 1]
    assert supported(model, "hidl-1.0", "hidl-1.2") == [1, 1]


def test_relaxing_keeps_a_model_off_the_first_generation():
    do("Model_relaxComputationFloat32toFloat16", model := out_of_order(), True)
    assert supported(finished(model), "hidl-1.0") == [0, 0]


def test_the_faults_of_a_query_come_in_order():
    model, device, query = unary(), ask("_getDevice", 0), "Model_getSupportedOperationsForDevices"
    assert refusal(query, model, *listed()) == D
    assert refusal(query, model, *listed(device, device)) == S
    assert refusal(query, finished(model), *listed(device, device)) == D
