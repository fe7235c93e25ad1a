import ctypes
import mmap
import os
import struct

import numpy as np
import pytest

from nnsched import ResultCode
from tests.ndk.client import FAILED, OK, D, S, ask, call, counted, do, operand, refusal, shared
from tests.ndk.models import (
    X,
    compilation_of,
    compiled,
    connect,
    failed_compilation,
    memory_for,
    model_with,
    suffering,
    unary,
)

pytestmark = pytest.mark.usefixtures("drivers")

each_side = pytest.mark.parametrize("side", ["Input", "Output"])


def flexible(*on):
    return compiled(unary(source=(0,), result=(0,)), *on)


def quantized(scale=0.5):
    return compiled(unary("RELU", type="TENSOR_QUANT8_ASYMM", scale=scale))


def contents(memory):
    target, view = shared(bytes(16))
    do("Memory_copy", memory, target)
    return view.view(np.float32).tolist()


def between(compilation, source, target, type_=None):
    execution = ask("Execution_create", compilation)
    do("Execution_setInputFromMemory", execution, 0, type_, source, 0, 0)
    do("Execution_setOutputFromMemory", execution, 0, None, target, 0, 0)
    return execution


@each_side
def test_a_role_must_agree_with_the_others(side):
    desc, compilation, add = ask("MemoryDesc_create"), quantized(), f"MemoryDesc_add{side}Role"
    for frequency in (0, -1, 1.5, float("nan")):
        assert call(add, desc, compilation, 0, frequency) == D
    assert [call(add, desc, compilation, index, 0.5) for index in (1, 0, 0)] == [D, OK, D]
    longer = compiled(unary("RELU", (5,), (5,), type="TENSOR_QUANT8_ASYMM", scale=0.5))
    for other in (compilation_of(), failed_compilation(), compiled(), quantized(scale=1), longer):
        assert call(add, desc, other, 0, 1) == D
    assert call(add, desc, quantized(), 0, 1) == OK


def test_dimensions_are_merged():
    desc = ask("MemoryDesc_create")
    given = [(0, 2), (), (3, 0), (3,), (4, 2), (3, 2)]
    assert [call("MemoryDesc_setDimensions", desc, *counted(each)) for each in given] == [
        OK,
        OK,
        OK,
        D,
        D,
        OK,
    ]
    assert call("MemoryDesc_addInputRole", desc, compiled(unary(source=(4, 0), result=())), 0, 1) == D
    do("MemoryDesc_addInputRole", desc := ask("MemoryDesc_create"), compiled(), 0, 1)
    assert call("MemoryDesc_setDimensions", desc, *counted([5])) == D


def test_a_scalar_has_no_dimensions():
    model = connect(model_with(operand(4), operand(type="INT32")), [("RANK", [0], [1])], [0], [1])
    do("MemoryDesc_addOutputRole", desc := ask("MemoryDesc_create"), compiled(model), 0, 1)
    assert [call("MemoryDesc_setDimensions", desc, *counted(each)) for each in ([1], [])] == [D, OK]


def test_a_descriptor_is_finished_once_and_only_with_a_role():
    desc, compilation = ask("MemoryDesc_create"), compiled()
    assert (call("MemoryDesc_finish", desc), refusal("Memory_createFromDesc", desc)) == (D, S)
    do("MemoryDesc_addInputRole", desc, compilation, 0, 1)
    assert [call("MemoryDesc_finish", desc) for _ in range(2)] == [OK, S]
    assert call("MemoryDesc_setDimensions", desc, *counted([4])) == S
    assert {call(f"MemoryDesc_add{side}Role", desc, compilation, 0, 1) for side in ("Input", "Output")} == {S}


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: compiled(None, "aidl-4"), OK),
        (lambda: compiled(unary("RELU"), "hidl-1.0"), FAILED),
        (lambda: flexible("hidl-1.2"), FAILED),
    ],
)
def test_an_explicit_device_allocates_or_nothing_does(make, code):
    do("MemoryDesc_addInputRole", desc := ask("MemoryDesc_create"), make(), 0, 1)
    do("MemoryDesc_finish", desc)
    assert refusal("Memory_createFromDesc", desc) == code


@each_side
def test_descriptor_memory_serves_whole_and_in_its_roles(side):
    compilation, other = compiled(), "Output" if side == "Input" else "Input"
    execution, setter = ask("Execution_create", compilation), f"Execution_set{side}FromMemory"
    for stranger in (memory_for(compilation, other), memory_for(compiled(), side)):
        assert call(setter, execution, 0, None, stranger, 0, 0) == D
    memory = memory_for(compilation, side)
    assert [call(setter, execution, 0, None, memory, *each) for each in [(0, 16), (4, 0), (0, 0)]] == [
        D,
        D,
        OK,
    ]


@pytest.mark.parametrize("on", [(), ("aidl-4",)])
def test_descriptor_memory_is_read_only_after_it_was_written(on):
    compilation = compiled(None, *on)
    first, second, third = (memory_for(compilation, "Input", "Output") for _ in range(3))
    assert call("Execution_compute", between(compilation, first, second)) == FAILED
    assert refusal("Execution_startCompute", between(compilation, first, second)) == FAILED
    assert (
        refusal("Execution_startComputeWithDependencies", between(compilation, first, second), None, 0, 0)
        == FAILED
    )
    assert call("Memory_copy", first, first) == call("Memory_copy", first, second) == D
    do("Memory_copy", shared(X)[0], first)
    event = ctypes.c_void_p(ask("Execution_startCompute", between(compilation, first, second)))
    chained = between(compilation, second, third)
    do("Event_wait", ask("Execution_startComputeWithDependencies", chained, ctypes.byref(event), 1, 0))
    assert (contents(second), contents(third)) == ((-X).tolist(), X.tolist())


def test_a_failure_leaves_descriptor_memory_uninitialised(drivers):
    compilation = compiled(None, "aidl-4")
    source, target = (memory_for(compilation, "Input", "Output") for _ in range(2))
    for memory in (source, target):
        do("Memory_copy", shared(X)[0], memory)
    with suffering(drivers["aidl-4"], fail_run=True):
        assert call("Execution_compute", between(compilation, source, target)) == FAILED
    assert call("Memory_copy", target, shared(X)[0]) == D
    assert call("Memory_copy", shared(X[:3])[0], source) == call("Memory_copy", source, shared(X)[0]) == D


def test_memory_of_unknown_shape_has_that_of_its_last_write():
    compilation = flexible("aidl-4")
    sized = memory_for(compilation, "Input", dimensions=[4])
    middle, last = (memory_for(compilation, "Input", "Output") for _ in range(2))
    do("Memory_copy", shared(X)[0], sized)
    do("Execution_compute", between(compilation, sized, middle, operand(4)))
    assert call("Execution_compute", between(compilation, middle, last, operand(3))) == FAILED
    do("Execution_compute", between(compilation, middle, last, operand(4)))
    assert contents(last) == X.tolist()


def test_a_copy_needs_the_same_size_type_and_shape():
    do("Memory_copy", shared(X)[0], source := memory_for(compiled(), "Input"))
    square, integers = compiled(unary("NEG", (2, 2), (2, 2))), compiled(unary(type="TENSOR_INT32"))
    for target in (shared(bytes(20))[0], memory_for(square, "Input"), memory_for(integers, "Input")):
        assert call("Memory_copy", source, target) == D
    assert call("Memory_copy", shared(X)[0], shared(bytes(20))[0]) == D
    assert contents(shared(X)[0]) == contents(source) == X.tolist()


def test_memory_that_is_read_only_is_never_written():
    memory, view = shared(X, mmap.PROT_READ)
    assert call("Memory_copy", shared(-X)[0], memory) == ResultCode.UNMAPPABLE
    execution = ask("Execution_create", compiled())
    do("Execution_setInput", execution, 0, None, X, 16)
    assert call("Execution_setOutputFromMemory", execution, 0, None, memory, 0, 16) or call(
        "Execution_compute", execution
    )
    assert contents(memory) == view.view(np.float32).tolist() == X.tolist()


def test_a_file_is_mapped_from_its_offset_and_may_then_be_closed(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(mmap.PAGESIZE) + X.tobytes())
    with path.open("rb") as file:
        fd, page = file.fileno(), mmap.PAGESIZE
        bad = (
            (16, 1, -1, 0),
            (16, 1, 99999, 0),
            (0, 1, fd, 0),
            (17, 1, fd, page),
            (16, 3, fd, 0),
            (16, 4, fd, 0),
        )
        for arguments in (*bad, (2**64 - 1, 1, fd, 0), (16, 1, fd, 2**64 - page)):
            assert refusal("Memory_createFromFd", *arguments) == FAILED, arguments
        memory = ask("Memory_createFromFd", 16, mmap.PROT_READ, fd, page)
    assert contents(memory) == X.tolist()


def test_freeing_a_memory_closes_its_descriptor_but_spares_its_users():
    execution, result = ask("Execution_create", compiled()), np.zeros(4, np.float32)
    memory, _ = shared(X)
    do("Execution_setInputFromMemory", execution, 0, None, memory, 0, 16)
    do("Execution_setOutput", execution, 0, None, result, 16)
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    call("Memory_free", memory)
    assert len(os.listdir("/proc/self/fd")) < before  # noqa: PTH208
    do("Execution_compute", execution)
    assert result.tolist() == (-X).tolist()


def test_what_is_no_hardware_buffer_is_refused():
    for wrong in (8, 2**64 - 8, shared(X)[0], bytes(64), struct.pack("=4sIiI", b"AHWB", 2, 0, 16)):
        assert refusal("Memory_createFromAHardwareBuffer", wrong) == D
