"""Reads what a client's pointers point to."""

import ctypes
from typing import Any

import numpy as np

from nnsched.core.errors import Error, ResultCode, require
from nnsched.graph.limits import MAX_RANK, MAX_TENSOR_BYTES, MAX_TENSORS
from nnsched.graph.types import Array, ChannelScales
from nnsched.model.nnapi import Operand
from nnsched.ndk.codes import OPERAND_TYPES

_BYTES: Any = ctypes.c_uint8 * MAX_TENSOR_BYTES
"""One type for all lengths, since making a ctypes type is slow. Only the bytes asked for are touched."""


class OperandType(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int32),
        ("dimensionCount", ctypes.c_uint32),
        ("dimensions", ctypes.POINTER(ctypes.c_uint32)),
        ("scale", ctypes.c_float),
        ("zeroPoint", ctypes.c_int32),
    )


class SymmPerChannelQuantParams(ctypes.Structure):
    _fields_ = (
        ("channelDim", ctypes.c_uint32),
        ("scaleCount", ctypes.c_uint32),
        ("scales", ctypes.POINTER(ctypes.c_float)),
    )


def null(name: str) -> Error:
    return Error(f"{name} is null", ResultCode.UNEXPECTED_NULL)


def bytes_at(address: int, length: int) -> Array:
    """A view, which is valid for as long as the client says."""
    require(length <= MAX_TENSOR_BYTES, f"{length:,} bytes are above the limit of {MAX_TENSOR_BYTES:,}")
    return np.frombuffer(_BYTES.from_address(address), np.uint8, length)


def items_at(pointer: Any, count: int, name: str, limit: int = MAX_TENSORS) -> tuple[Any, ...]:
    if count and not pointer:
        raise null(name)
    require(count <= limit, f"{count:,} {name} are above the limit of {limit:,}")
    return tuple(pointer[:count]) if count else ()


def operand_at(address: int) -> Operand:
    given = OperandType.from_address(address)
    require(0 <= given.type < len(OPERAND_TYPES), f"there is no operand type {given.type}")
    dimensions = items_at(given.dimensions, given.dimensionCount, "dimensions", MAX_RANK)
    return Operand(OPERAND_TYPES[given.type], dimensions, given.scale, given.zeroPoint)


def scales_at(address: int) -> ChannelScales:
    given = SymmPerChannelQuantParams.from_address(address)
    return ChannelScales(given.channelDim, items_at(given.scales, given.scaleCount, "scales"))
