"""The 69 functions. The header, the library and the Python entries are all made from this table."""

from collections.abc import Callable
from typing import Any

from nnsched.core.levels import FeatureLevel
from nnsched.core.policy import DEFAULT_LOOP_TIMEOUT, MAX_LOOP_TIMEOUT
from nnsched.ndk import device
from nnsched.ndk.compilation import Burst, Compilation
from nnsched.ndk.declarations import PREFIX, declare
from nnsched.ndk.descriptor import MemoryDesc
from nnsched.ndk.device import Device
from nnsched.ndk.event import Event
from nnsched.ndk.execution import Execution
from nnsched.ndk.memory import Memory
from nnsched.ndk.model import Model

HANDLES = {
    each.__name__: each for each in (Burst, Compilation, Device, Event, Execution, Memory, MemoryDesc, Model)
}

CONSTANTS = {
    f"{PREFIX}_getRuntimeFeatureLevel": ("int64_t", max(FeatureLevel).value),
    f"{PREFIX}_getDefaultLoopTimeout": ("uint64_t", round(DEFAULT_LOOP_TIMEOUT * 1e9)),
    f"{PREFIX}_getMaximumLoopTimeout": ("uint64_t", round(MAX_LOOP_TIMEOUT * 1e9)),
}
"""The functions that take nothing and cannot fail, with the type and value that each returns."""

_BUFFER = "void* buffer?, size_t length"
_REGION = "const Memory* memory, size_t offset, size_t length"
_DEVICES = "const Device* devices[count], uint32_t count"
_OPERANDS = (
    "uint32_t inputCount, const uint32_t inputs[inputCount], "
    "uint32_t outputCount, const uint32_t outputs[outputCount]"
)
_ARGUMENT = "Execution* execution, int32_t index, const OperandType* type?"
_PORT = "const Compilation* compilation, uint32_t index"

# fmt: off
_ROWS: list[tuple[str, Callable[..., Any]]] = [
    ("_getDeviceCount() -> uint32_t count", device.count),
    ("_getDevice(uint32_t index) -> Device* device", device.at),
    ("Device_getName(const Device* device) -> const char* name", Device.name),
    ("Device_getVersion(const Device* device) -> const char* version", Device.version),
    ("Device_getType(const Device* device) -> int32_t type", Device.type),
    ("Device_getFeatureLevel(const Device* device) -> int64_t level", Device.feature_level),
    ("Device_wait(const Device* device)", Device.wait),

    ("Model_create() -> Model* model", Model),
    ("Model_free(Model* model)", Model.free),
    ("Model_addOperand(Model* model, const OperandType* type)", Model.add_operand),
    (f"Model_setOperandValue(Model* model, int32_t index, const {_BUFFER})", Model.set_value),
    (f"Model_setOperandValueFromMemory(Model* model, int32_t index, {_REGION})", Model.set_value_from_memory),
    ("Model_setOperandValueFromModel(Model* model, int32_t index, const Model* value)",
        Model.set_value_from_model),
    ("Model_setOperandSymmPerChannelQuantParams(Model* model, int32_t index, "
        "const SymmPerChannelQuantParams* scales)", Model.set_scales),
    (f"Model_addOperation(Model* model, OperationType type, {_OPERANDS})", Model.add_operation),
    (f"Model_identifyInputsAndOutputs(Model* model, {_OPERANDS})", Model.identify),
    ("Model_relaxComputationFloat32toFloat16(Model* model, bool allow)", Model.relax),
    ("Model_finish(Model* model)", Model.finish),
    (f"Model_getSupportedOperationsForDevices(const Model* model, {_DEVICES}) -> bool supported[]",
        Model.supported_operations),

    ("Compilation_create(Model* model) -> Compilation* compilation", Compilation),
    (f"Compilation_createForDevices(Model* model, {_DEVICES}) -> Compilation* compilation", Compilation),
    ("Compilation_free(Compilation* compilation)", Compilation.free),
    ("Compilation_setPreference(Compilation* compilation, int32_t preference)", Compilation.set_preference),
    ("Compilation_setPriority(Compilation* compilation, int priority)", Compilation.set_priority),
    ("Compilation_setTimeout(Compilation* compilation, uint64_t nanoseconds)", Compilation.set_timeout),
    ("Compilation_setCaching(Compilation* compilation, const char* folder, const uint8_t* token)",
        Compilation.set_caching),
    ("Compilation_finish(Compilation* compilation)", Compilation.finish),
    (f"Compilation_getPreferredMemoryAlignmentForInput({_PORT}) -> uint32_t alignment",
        lambda compilation, index: compilation.port("input", index).preference.alignment),
    (f"Compilation_getPreferredMemoryPaddingForInput({_PORT}) -> uint32_t padding",
        lambda compilation, index: compilation.port("input", index).preference.padding),
    (f"Compilation_getPreferredMemoryAlignmentForOutput({_PORT}) -> uint32_t alignment",
        lambda compilation, index: compilation.port("output", index).preference.alignment),
    (f"Compilation_getPreferredMemoryPaddingForOutput({_PORT}) -> uint32_t padding",
        lambda compilation, index: compilation.port("output", index).preference.padding),

    ("Execution_create(Compilation* compilation) -> Execution* execution", Execution),
    ("Execution_free(Execution* execution)", Execution.free),
    (f"Execution_setInput({_ARGUMENT}, const {_BUFFER})", Execution.set_input),
    (f"Execution_setOutput({_ARGUMENT}, {_BUFFER})", Execution.set_output),
    (f"Execution_setInputFromMemory({_ARGUMENT}, {_REGION})", Execution.set_input_from_memory),
    (f"Execution_setOutputFromMemory({_ARGUMENT}, {_REGION})", Execution.set_output_from_memory),
    ("Execution_enableInputAndOutputPadding(Execution* execution, bool enable)", Execution.enable_padding),
    ("Execution_setReusable(Execution* execution, bool reusable)", Execution.set_reusable),
    ("Execution_setMeasureTiming(Execution* execution, bool measure)", Execution.set_measured),
    ("Execution_setTimeout(Execution* execution, uint64_t nanoseconds)", Execution.set_timeout),
    ("Execution_setLoopTimeout(Execution* execution, uint64_t nanoseconds)", Execution.set_loop_timeout),
    ("Execution_compute(Execution* execution)", Execution.compute),
    ("Execution_burstCompute(Execution* execution, Burst* burst)", Execution.compute_in_burst),
    ("Execution_startCompute(Execution* execution) -> Event* event", Execution.start),
    ("Execution_startComputeWithDependencies(Execution* execution, const Event* dependencies[count]?, "
        "uint32_t count, uint64_t nanoseconds) -> Event* event", Execution.start_after),
    ("Execution_getOutputOperandRank(Execution* execution, int32_t index) -> uint32_t rank",
        Execution.output_rank),
    ("Execution_getOutputOperandDimensions(Execution* execution, int32_t index) -> uint32_t dimensions[]",
        Execution.output_dimensions),
    ("Execution_getDuration(const Execution* execution, int32_t code) -> uint64_t nanoseconds",
        Execution.duration),

    ("Burst_create(Compilation* compilation) -> Burst* burst", Burst),
    ("Burst_free(Burst* burst)", Burst.free),

    ("Event_createFromSyncFenceFd(int fd) -> Event* event", Event.from_descriptor),
    ("Event_getSyncFenceFd(const Event* event) -> int fd", Event.descriptor),
    ("Event_wait(Event* event)", Event.wait),
    ("Event_free(Event* event)", Event.free),

    ("MemoryDesc_create() -> MemoryDesc* desc", MemoryDesc),
    ("MemoryDesc_free(MemoryDesc* desc)", MemoryDesc.free),
    (f"MemoryDesc_addInputRole(MemoryDesc* desc, {_PORT}, float frequency)", MemoryDesc.add_input_role),
    (f"MemoryDesc_addOutputRole(MemoryDesc* desc, {_PORT}, float frequency)", MemoryDesc.add_output_role),
    ("MemoryDesc_setDimensions(MemoryDesc* desc, uint32_t rank, const uint32_t dimensions[rank]?)",
        MemoryDesc.set_dimensions),
    ("MemoryDesc_finish(MemoryDesc* desc)", MemoryDesc.finish),

    ("Memory_createFromDesc(const MemoryDesc* desc) -> Memory* memory", MemoryDesc.allocate),
    ("Memory_createFromFd(size_t size, int protection, int fd, size_t offset) -> Memory* memory",
        Memory.from_descriptor),
    ("Memory_createFromAHardwareBuffer(const AHardwareBuffer* buffer) -> Memory* memory",
        Memory.from_hardware_buffer),
    ("Memory_copy(const Memory* source, const Memory* target)", Memory.copy_to),
    ("Memory_free(Memory* memory)", Memory.free),
]
# fmt: on

FUNCTIONS = tuple(declare(*row) for row in _ROWS)
