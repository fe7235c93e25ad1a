"""Run neural networks from asyncio across several devices."""

from nnsched.core.errors import (
    BadDataError,
    BadStateError,
    CancelledError,
    DeadlineError,
    Error,
    ResultCode,
)
from nnsched.core.fence import Fence
from nnsched.core.policy import ExecutionPreference, Priority
from nnsched.memory.preference import MemoryPreference
from nnsched.model.builder import ModelBuilder
from nnsched.model.load import load
from nnsched.model.model import Model
from nnsched.runtime.execution import Execution
from nnsched.runtime.net import Burst, Net
from nnsched.runtime.runtime import Runtime
from nnsched.runtime.tensors import Result, TensorInfo
from nnsched.runtime.trace import Trace

__all__ = [
    "BadDataError",
    "BadStateError",
    "Burst",
    "CancelledError",
    "DeadlineError",
    "Error",
    "Execution",
    "ExecutionPreference",
    "Fence",
    "MemoryPreference",
    "Model",
    "ModelBuilder",
    "Net",
    "Priority",
    "Result",
    "ResultCode",
    "Runtime",
    "TensorInfo",
    "Trace",
    "load",
]
