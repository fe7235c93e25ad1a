"""Small models, built through the library."""

from contextlib import contextmanager

import numpy as np

from nnsched.devices import Faults
from tests.ndk.client import D, ask, call, code_of, counted, device_named, do, listed, operand

X = np.array([1, -2, 3, -4], np.float32)


def model_with(*operands):
    model = ask("Model_create")
    for each in operands:
        do("Model_addOperand", model, each)
    return model


def connect(model, operations, inputs, outputs):
    for kind, reads, writes in operations:
        do("Model_addOperation", model, code_of(kind), *counted(reads), *counted(writes))
    do("Model_identifyInputsAndOutputs", model, *counted(inputs), *counted(outputs))
    return model


def finished(model):
    do("Model_finish", model)
    return model


def unary(kind="NEG", source=(4,), result=(4,), **details):
    """Unfinished."""
    model = model_with(operand(*source, **details), operand(*result, **details))
    return connect(model, [(kind, [0], [1])], [0], [1])


def endless():
    """A loop over four numbers that never ends."""
    flag = operand(1, type="TENSOR_BOOL8")
    condition = model_with(operand(4), flag, flag)
    do("Model_setOperandValue", condition, 1, b"\0", 1)
    connect(condition, [("LOGICAL_NOT", [1], [2])], [0], [2])
    model = model_with(operand(type="MODEL"), operand(type="MODEL"), operand(4), operand(4))
    do("Model_setOperandValueFromModel", model, 0, finished(condition))
    do("Model_setOperandValueFromModel", model, 1, finished(unary()))
    return connect(model, [("WHILE", [0, 1, 2], [3])], [2], [3])


def compilation_of(model=None, *on):
    """Unfinished, on the devices with these names or on all."""
    model = finished(model or unary())
    if on:
        return ask("Compilation_createForDevices", model, *listed(*map(device_named, on)))
    return ask("Compilation_create", model)


def compiled(model=None, *on):
    do("Compilation_finish", compilation := compilation_of(model, *on))
    return compilation


def failed_compilation():
    compilation = compilation_of(unary("NEG"), "hidl-1.0")
    assert call("Compilation_finish", compilation) == D
    return compilation


def ready(compilation, *settings, length=4):
    """An execution of X, and its output. Each setting is a setter's name and its value."""
    execution, result = ask("Execution_create", compilation), np.zeros(length, np.float32)
    for name, value in settings:
        do(f"Execution_{name}", execution, value)
    do("Execution_setInput", execution, 0, None, X, X.nbytes)
    do("Execution_setOutput", execution, 0, None, result, result.nbytes)
    _buffers.append(result)
    return execution, result


_buffers = []
"""They must outlive their executions, even if a test drops them."""


def memory_for(compilation, *sides, dimensions=()):
    """From a descriptor with the first input, the first output or both as its roles."""
    desc = ask("MemoryDesc_create")
    for side in sides:
        do(f"MemoryDesc_add{side}Role", desc, compilation, 0, 1.0)
    do("MemoryDesc_setDimensions", desc, *counted(dimensions))
    do("MemoryDesc_finish", desc)
    memory = ask("Memory_createFromDesc", desc)
    call("MemoryDesc_free", desc)
    return memory


@contextmanager
def suffering(driver, **faults):
    driver.faults = Faults(**faults)
    try:
        yield
    finally:
        driver.faults = Faults()
