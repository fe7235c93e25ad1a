"""Copies between device memory, shared memory and arrays."""

import numpy as np

from nnsched.core.errors import BadDataError, Error, ResultCode, as_error, require
from nnsched.graph.types import Array, are_compatible, format_shape
from nnsched.memory.shared import SharedMemory
from nnsched.runtime.domains import Memory

Copyable = Memory | SharedMemory | Array


def copy_memory(source: Copyable, destination: Copyable) -> None:
    """Blocks. Shared memory is plain bytes, so only its size must match; tensors must match in type too."""
    for each in (source, destination):
        valid = isinstance(each, Memory | SharedMemory | np.ndarray)
        require(valid, f"it copies a Memory, a SharedMemory or an array, not {type(each).__name__}")
    try:
        require(not isinstance(source, Memory) or source.initialized, "the source is uninitialised")
        if isinstance(destination, Memory):
            _copy_to_memory(source, destination)
        else:
            _copy_to_host(source, destination)
    except Exception as failure:
        if isinstance(destination, Memory):
            destination._initialized = False
        raise as_error(failure).within("copy_memory") from failure.__cause__


def _copy_to_memory(source: Copyable, destination: Memory) -> None:
    type_ = destination._type
    if isinstance(source, SharedMemory):
        require(type_.is_static, f"plain bytes do not tell the shape of {type_}; copy from an array")
        require(source.size == type_.nbytes, f"{source.size} bytes are not a tensor of {type_}")
        array = source.view(0, source.size).view(type_.dtype).reshape(type_.extents)
    else:
        alike = not isinstance(source, Memory) or (
            (source._type.kind, source._type.quantization) == (type_.kind, type_.quantization)
        )
        if not (alike and source.dtype == type_.dtype and are_compatible(source.shape, type_.shape)):
            given = f"{source.dtype}{format_shape(source.shape)}"
            raise BadDataError(f"{given} and {type_} differ in type, quantisation or shape")
        array = np.asarray(source)
    destination._write(array)
    destination._initialized = True


def _copy_to_host(source: Copyable, destination: SharedMemory | Array) -> None:
    array, into = _on_host(source), _on_host(destination)
    if not into.flags.writeable:
        raise Error("the destination is read-only", ResultCode.UNMAPPABLE)
    if isinstance(source, SharedMemory) or isinstance(destination, SharedMemory):
        require(array.nbytes == into.nbytes, f"{array.nbytes} bytes do not make {into.nbytes}")
        require(not (array.dtype.hasobject or into.dtype.hasobject), "memory holds numbers, not objects")
        array = np.ascontiguousarray(array).reshape(-1).view(np.uint8).view(into.dtype).reshape(into.shape)
    if (array.dtype, array.shape) != (into.dtype, into.shape):
        raise BadDataError(f"{array.dtype}{list(array.shape)} and {into.dtype}{list(into.shape)} differ")
    into[...] = array


def _on_host(memory: Copyable) -> Array:
    return memory.view(0, memory.size) if isinstance(memory, SharedMemory) else np.asarray(memory)
