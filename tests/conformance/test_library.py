"""Android's cases through libneuralnetworks.so, in the ways that Android runs them.

All cases run the first way, and a sample the others. With NNSCHED_ALL_WAYS=1 all run every way.
"""

import base64
import ctypes
import hashlib
import itertools
import os
from contextlib import ExitStack

import numpy as np
import pytest

from tests.conformance.cases import (
    all_cases,
    cases_ending_in,
    check_each,
    check_outputs,
    dtype_of,
    signed_twin,
    with_unknown_outputs,
)
from tests.conformance.test_definitions import NNAPI_KINDS
from tests.ndk import client
from tests.ndk.client import Refused, ask, code_of, counted, do, output_shape, shared

STRIDE = 1 if os.environ.get("NNSCHED_ALL_WAYS") else 67


@pytest.fixture(scope="module", autouse=True)
def _default_device():
    with client.devices(""):
        yield


def data_of(operand):
    return np.frombuffer(base64.b64decode(operand["data"] or ""), np.uint8)


class Trial(ExitStack):
    """One case, and the objects made for it."""

    def __init__(self, case):
        super().__init__()
        self.case, self._models, self._constants = case, {}, []
        main = case["main"]
        self.inputs, self.outputs = (
            [main["operands"][at] for at in main[side]] for side in ("inputs", "outputs")
        )

    def own(self, kind, handle):
        self.callback(client.call, f"{kind}_free", handle)
        return handle

    def new(self, name, *arguments):
        return self.own(name.split("_")[0], ask(name, *arguments))

    def memory_of(self, data):
        memory, view = shared(data)
        return self.own("Memory", memory), view

    def build(self, stated=None):
        """The model, unfinished."""
        stated, model = stated or self.case["main"], self.new("Model_create")
        unknown = stated["outputs"] if stated is self.case["main"] and "unknown_outputs" in self.case else ()
        for index, each in enumerate(stated["operands"]):
            dimensions = [0 if index in unknown else extent for extent in each["dimensions"]]
            details = {name: each[name] for name in ("type", "scale", "zero_point")}
            do("Model_addOperand", model, client.operand(*dimensions, **details))
            if channels := each["channel_quant"]:
                scales = client.scales(channels["channel_dim"], *channels["scales"])
                do("Model_setOperandSymmPerChannelQuantParams", model, index, scales)
            self._set_value(model, index, each["lifetime"], data_of(each))
        for each in stated["operations"]:
            do(
                "Model_addOperation",
                model,
                code_of(each["op"]),
                *counted(each["inputs"]),
                *counted(each["outputs"]),
            )
        do("Model_identifyInputsAndOutputs", model, *counted(stated["inputs"]), *counted(stated["outputs"]))
        do("Model_relaxComputationFloat32toFloat16", model, self.case["relaxed"])
        return model

    def _set_value(self, model, index, lifetime, data):
        if lifetime == "SUBGRAPH":
            if (number := data.view(np.uint32).item()) not in self._models:
                self._models[number] = self.build(self.case["referenced"][number])
                do("Model_finish", self._models[number])
            do("Model_setOperandValueFromModel", model, index, self._models[number])
        elif lifetime == "CONSTANT_REFERENCE":
            do("Model_setOperandValueFromMemory", model, index, self.memory_of(data)[0], 0, data.size)
        elif lifetime in ("CONSTANT_COPY", "NO_VALUE"):
            self._constants.append(data)
            do("Model_setOperandValue", model, index, data if data.size else None, data.size)

    def compile(self, model, cache=None):
        compilation = self.new("Compilation_create", model)
        if cache:
            token = hashlib.sha256(self.case["name"].encode()).digest()
            do("Compilation_setCaching", compilation, bytes(cache), token)
        do("Compilation_finish", compilation)
        for side, operands in (("Input", self.inputs), ("Output", self.outputs)):
            for index in range(len(operands)):
                for what in ("Alignment", "Padding"):
                    query = f"Compilation_getPreferredMemory{what}For{side}"
                    assert ask(query, compilation, index, as_=ctypes.c_uint32).bit_count() == 1
        return compilation

    def bind_buffers(self, compilation, execution):
        """Returns a function that gives the outputs' bytes."""
        inputs = [data_of(each) for each in self.inputs]
        outputs = [np.full(data_of(each).size or 1, 0xAB, np.uint8) for each in self.outputs]
        self._constants.append(inputs)
        for side, arrays in (("Input", inputs), ("Output", outputs)):
            for index, data in enumerate(arrays):
                do(f"Execution_set{side}", execution, index, None, data if data.size else None, data.size)
        return lambda: outputs

    def bind_device_memories(self, compilation, execution):
        def allocate(side, index):
            desc = self.new("MemoryDesc_create")
            do(f"MemoryDesc_add{side}Role", desc, compilation, index, 1.0)
            do("MemoryDesc_finish", desc)
            memory = self.new("Memory_createFromDesc", desc)
            do(f"Execution_set{side}FromMemory", execution, index, None, memory, 0, 0)
            return memory

        def read(memory, operand):
            target, view = self.memory_of(bytes(data_of(operand).size))
            do("Memory_copy", memory, target)
            return view

        for index, data in enumerate(map(data_of, self.inputs)):
            if data.size:
                do("Memory_copy", self.memory_of(data)[0], allocate("Input", index))
            else:
                do("Execution_setInput", execution, index, None, None, 0)
        memories = [allocate("Output", index) for index in range(len(self.outputs))]
        return lambda: list(map(read, memories, self.outputs))

    def launch(self, way, compilation, execution):
        if way == "burst":
            do("Execution_burstCompute", execution, self.new("Burst_create", compilation))
        elif way == "asynchronous":
            do("Event_wait", self.own("Event", ask("Execution_startCompute", execution)))
        elif way == "fenced":
            event = ask("Execution_startComputeWithDependencies", execution, None, 0, 0)
            do("Event_wait", self.own("Event", event))
        else:
            do("Execution_compute", execution)

    def execute(self, way, compilation, times):
        execution = self.new("Execution_create", compilation)
        do("Execution_setReusable", execution, times > 1)
        read = (self.bind_device_memories if way == "device memory" else self.bind_buffers)(
            compilation, execution
        )
        for _ in range(times):
            self.launch(way, compilation, execution)
            results = []
            for index, (data, operand) in enumerate(zip(written := read(), self.outputs, strict=True)):
                shape = None if operand["ignored"] else output_shape(execution, index)
                results.append(None if shape is None else np.ndarray(shape, dtype_of(operand), data))
            check_outputs(self.case, results)
            for data in written:  # So that the next computation must write them again.
                data[:] = 0xAB


def check_failure(trial):
    try:
        model = trial.build()
    except Refused:
        return
    do("Model_finish", model)
    try:
        compilation = trial.compile(model)
    except Refused:
        return
    execution = trial.new("Execution_create", compilation)
    do("Execution_setLoopTimeout", execution, 20_000_000)
    trial.bind_buffers(compilation, execution)
    code = client.call("Execution_compute", execution)
    assert code == client.LATE if "infinite_loop" in trial.case["name"] else code != client.OK


@pytest.mark.parametrize("kind", NNAPI_KINDS)
def test_every_case_synchronously(kind):
    def check(case):
        with Trial(case) as trial:
            if case["expect_failure"]:
                check_failure(trial)
            else:
                do("Model_finish", model := trial.build())
                trial.execute("synchronous", trial.compile(model), times=1)

    check_each(cases_ending_in(kind), check)


def plain_ways(case):
    main = case["main"]
    none_empty = all(main["operands"][index]["data"] for index in main["outputs"])
    return ["synchronous", "asynchronous", "burst", *(["fenced", "device memory"] if none_empty else [])]


VARIATIONS = {
    "plain": (lambda case: case, plain_ways, (1, 2)),
    "dynamic output shapes": (with_unknown_outputs, lambda case: ["synchronous"], (1, 2)),
    "signed": (signed_twin, lambda case: ["synchronous"], (1,)),
}
"""Each has the case that it makes of one, its ways, and how often each of its executions computes."""


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize("part", range(4))
def test_each_way_with_and_without_caching_and_reuse(variation, part, tmp_path):
    varied, ways, repeats = VARIATIONS[variation]

    def check(case):
        with Trial(case) as trial:
            do("Model_finish", model := trial.build())
            plain, _, cached = (trial.compile(model, cache) for cache in (None, tmp_path, tmp_path))
            for way, compilation, times in itertools.product(ways(case), (plain, cached), repeats):
                trial.execute(way, compilation, times)

    sample = [case for case in all_cases() if not case["expect_failure"]][::STRIDE][part::4]
    cases = list(filter(None, map(varied, sample)))
    assert cases
    check_each(cases, check)
