"""Run neural networks from asyncio across several devices."""

from nnsched.core.errors import (
    BadDataError,
    BadStateError,
    CancelledError,
    DeadlineError,
    Error,
    InsufficientSizeError,
    ResultCode,
)
from nnsched.core.fence import Fence
from nnsched.core.policy import ExecutionPreference, Priority
from nnsched.memory.preference import MemoryPreference
from nnsched.memory.shared import SharedMemory
from nnsched.model.builder import ModelBuilder
from nnsched.model.load import load
from nnsched.model.model import Model
from nnsched.runtime.binding import Binding
from nnsched.runtime.copying import copy_memory
from nnsched.runtime.domains import Memory
from nnsched.runtime.execution import Execution
from nnsched.runtime.net import Burst, Net
from nnsched.runtime.regions import Region
from nnsched.runtime.runtime import Runtime
from nnsched.runtime.tensors import Result, TensorInfo
from nnsched.runtime.timing import Timing
from nnsched.runtime.trace import Trace

__all__ = [
    "BadDataError",
    "BadStateError",
    "Binding",
    "Burst",
    "CancelledError",
    "DeadlineError",
    "Error",
    "Execution",
    "ExecutionPreference",
    "Fence",
    "InsufficientSizeError",
    "Memory",
    "MemoryPreference",
    "Model",
    "ModelBuilder",
    "Net",
    "Priority",
    "Region",
    "Result",
    "ResultCode",
    "Runtime",
    "SharedMemory",
    "TensorInfo",
    "Timing",
    "Trace",
    "copy_memory",
    "load",
]
