"""A warm MobileNet v2 through libneuralnetworks.so, against the same through Python.

    python -m benchmarks.c_abi

The target is a ratio of at most 1.05. The library is called through ctypes, whose cost counts against it.
"""

import asyncio
import ctypes
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nnsched
from benchmarks.timing import interleaved, models_folder, random_inputs, ratio
from nnsched.graph.graph import Graph, Operation, Tensor
from nnsched.graph.types import Array, Kind, TensorType
from nnsched.model.nnapi import SCALAR_KINDS, TENSOR_KINDS
from nnsched.ndk import device
from nnsched.ndk.build import build
from nnsched.ndk.codes import OPERAND_TYPES, OPERATIONS
from nnsched.ndk.pointers import OperandType, SymmPerChannelQuantParams
from nnsched.ops.calls import _expresses, call_of
from nnsched.ops.registry import signature_of
from nnsched.ops.signature import Param

ROUNDS = 40
MODELS = ["mobilenet_v2_f32.tflite", "mobilenet_v2_uint8.tflite"]
KINDS = {Param.INT: Kind.INT32, Param.INTS: Kind.INT32, Param.FLOAT: Kind.FLOAT32, Param.BOOL: Kind.BOOL}


class Library(ctypes.CDLL):
    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self, f"ANeuralNetworks{name}")(*arguments):
            raise SystemExit(f"{name} gave {nnsched.ResultCode(code).name}")

    def create(self, kind: str, *arguments: object) -> ctypes.c_void_p:
        self.call(f"{kind}_create", *arguments, ctypes.byref(handle := ctypes.c_void_p()))
        return handle


def counted(values: Sequence[float], element: Any = ctypes.c_uint32) -> tuple[int, object]:
    return len(values), (element * len(values))(*values)


def region(array: Array) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return array.ctypes.data_as(ctypes.c_void_p), ctypes.c_size_t(array.nbytes)


def positional(graph: Graph, operation: Operation, tensors: list[Tensor]) -> list[int]:
    """The operation's operands as NNAPI lists them. Its attributes are appended to the tensors."""
    signature, call = signature_of(operation.kind), call_of(graph, operation)
    form = next(each for each in signature.forms if _expresses(signature, each, call))
    indices = dict(zip(signature.input_names, operation.inputs, strict=False))
    for name in filter(signature.attrs.__contains__, form.operands.split()):
        kind = KINDS[signature.attrs[name].param]
        value, indices[name] = np.array(call[name], kind.dtype), len(tensors)
        tensors.append(Tensor(TensorType(kind, value.shape), value=value))
    return [indices[name] for name in form.operands.split()]


def compile_in_c(library: Library, graph: Graph) -> ctypes.c_void_p:
    model, tensors, kept = library.create("Model"), list(graph.tensors), []
    lists = [positional(graph, operation, tensors) for operation in graph.operations]
    for index, tensor in enumerate(tensors):
        type_ = tensor.type
        names = {kind: name for name, kind in (TENSOR_KINDS if type_.shape else SCALAR_KINDS).items()}
        code = OPERAND_TYPES.index(names[type_.kind])
        stated = OperandType(code, *counted(type_.extents), type_.scale, type_.zero_point)
        library.call("Model_addOperand", model, ctypes.byref(stated))
        if channels := type_.channels:
            scales = SymmPerChannelQuantParams(channels.axis, *counted(channels.scales, ctypes.c_float))
            library.call("Model_setOperandSymmPerChannelQuantParams", model, index, ctypes.byref(scales))
        if tensor.value is not None:
            kept.append(np.ascontiguousarray(tensor.value))
            library.call("Model_setOperandValue", model, index, *region(kept[-1]))
    for operation, inputs in zip(graph.operations, lists, strict=True):
        code = OPERATIONS.index(operation.kind)
        library.call("Model_addOperation", model, code, *counted(inputs), *counted(operation.outputs))
    library.call("Model_identifyInputsAndOutputs", model, *counted(graph.inputs), *counted(graph.outputs))
    library.call("Model_finish", model)
    library.call("Compilation_finish", compilation := library.create("Compilation", model))
    return compilation


def ways_in_c(library: Library, graph: Graph, image: Array, scores: Array) -> list[Callable[[], object]]:
    """With a new execution each time, and with a reusable one."""
    compilation, source, target = compile_in_c(library, graph), region(image), region(scores)

    def prepare() -> ctypes.c_void_p:
        execution = library.create("Execution", compilation)
        library.call("Execution_setInput", execution, 0, None, *source)
        library.call("Execution_setOutput", execution, 0, None, *target)
        return execution

    def once() -> None:
        library.call("Execution_compute", execution := prepare())
        library.ANeuralNetworksExecution_free(execution)

    library.call("Execution_setReusable", reusable := prepare(), True)
    return [once, partial(library.call, "Execution_compute", reusable)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = Library(str(build(Path(folder))))
    print("| model | Python, ms | C, one-shot | C, reusable |\n| --- | --- | --- | --- |")
    for name in MODELS:
        with nnsched.Runtime(device.runtime().devices) as runtime:  # Both sides compute on the same threads.
            net = runtime.compile_sync(model := nnsched.load(models_folder() / name))
            (image,) = random_inputs(net)
            (expected,) = net.run_sync(image)
            ways = ways_in_c(library, model.graph, image, scores := np.zeros_like(expected))
            python, *others = asyncio.run(interleaved([partial(net.run_sync, image), *ways], ROUNDS))
        np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-5)
        ratios = " | ".join(f"{ratio(each, python):.3f}" for each in others)
        print(f"| {name} | {np.median(python) * 1e3:.2f} | {ratios} |")


if __name__ == "__main__":
    main()
