"""The types and contents of a file's tensors."""

import math

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.graph.structure import check_type
from nnsched.graph.types import Array, ChannelScales, Extents, Kind, Shape, TensorType
from nnsched.model.tflite.reader import FileTensor, Sparsity

_PLAIN = {
    "FLOAT32": Kind.FLOAT32,
    "FLOAT16": Kind.FLOAT16,
    "BOOL": Kind.BOOL,
    "INT4": Kind.INT8,
    "INT8": Kind.INT8,
    "INT16": Kind.INT16,
    "INT32": Kind.INT32,
    "INT64": Kind.INT64,
    "UINT8": Kind.UINT8,
    "UINT32": Kind.UINT32,
    "COMPLEX64": Kind.INT64,  # The same bits. Only the operators that spectra.py names may see them.
}
_QUANTIZED = {
    "INT4": Kind.QINT8,
    "INT8": Kind.QINT8,
    "INT16": Kind.QSYMM16,
    "UINT8": Kind.QUINT8,
    "UINT16": Kind.QUINT16,
}
_LEAST_SCALE = 2.0**-60
"""Converters give a channel of zeros the scale 0."""


def unsupported_feature(tensor: FileTensor) -> str | None:
    quantization = tensor.quantization
    if tensor.is_external:
        return "weights in a separate file"
    if quantization.blocks:
        return "blockwise quantisation, other than along the rows of a dense layer's weights or of a table"
    if not quantization.is_affine:
        return "custom or multi-axis quantisation"
    if tensor.type == "INT4" and not tensor.data:
        return "INT4 tensors other than constants"
    if tensor.type in _QUANTIZED and len(quantization.scales) > 1:
        symmetric = _QUANTIZED[tensor.type] is Kind.QINT8 and not quantization.zero_point
        return None if symmetric else "per-channel quantisation other than symmetric 8-bit"
    known = tensor.type in _PLAIN or tensor.type == "RESOURCE" or _is_quantized(tensor)
    return None if known else f"{tensor.type} tensors"


def _is_quantized(tensor: FileTensor) -> bool:
    return tensor.type in _QUANTIZED and any(tensor.quantization.scales)


def stored_type(tensor: FileTensor) -> TensorType:
    """Checked, and with the shape as the file states it."""
    if feature := unsupported_feature(tensor):
        raise BadDataError(f"nnsched does not support {feature}")
    require(tensor.type != "RESOURCE", "a variable's handle cannot be used as data")
    scales, zero_point = tensor.quantization.scales, tensor.quantization.zero_point
    if tensor.type in _QUANTIZED and len(scales) > 1:
        channels = ChannelScales(tensor.quantization.axis, tuple(scale or _LEAST_SCALE for scale in scales))
        type_ = TensorType(Kind.QCHANNEL8, tensor.shape, channels=channels)
    elif _is_quantized(tensor):
        type_ = TensorType(_QUANTIZED[tensor.type], tensor.shape, scales[0], zero_point)
    else:
        is_bias = tensor.type in ("INT32", "INT64") and len(scales) == 1
        type_ = TensorType(_PLAIN[tensor.type], tensor.shape, scales[0] if is_bias else 0.0)
    check_type(type_)
    return type_


def open_axes(tensor: FileTensor) -> frozenset[int]:
    """The axes whose stored extents only stand in for ones that the converter did not know."""
    return frozenset(axis for axis, n in enumerate(tensor.shape_signature[: len(tensor.shape)]) if n < 0)


def promised_shape(tensor: FileTensor) -> Shape:
    if not tensor.shape and not tensor.has_rank:
        return None
    unknown = open_axes(tensor)
    return tuple(None if axis in unknown else extent for axis, extent in enumerate(tensor.shape))


def contents(tensor: FileTensor, type_: TensorType) -> Array:
    """A read-only view of the file, unless the data is packed, sparse or misaligned."""
    if tensor.sparsity is None:
        value = _elements(tensor, type_, type_.size).reshape(type_.extents)
    else:
        positions = _sparse_positions(tensor.sparsity, type_.extents)
        value = np.zeros(type_.extents, type_.dtype)
        value.reshape(-1)[positions] = _elements(tensor, type_, len(positions))
    value.flags.writeable = False
    return value


def _elements(tensor: FileTensor, type_: TensorType, count: int) -> Array:
    needed = (count + 1) // 2 if tensor.type == "INT4" else count * type_.dtype.itemsize
    require(len(tensor.data) >= needed, f"{type_} needs {needed:,} bytes, but has {len(tensor.data):,}")
    stored = np.frombuffer(tensor.data[:needed], np.int8)
    if tensor.type == "INT4":
        return np.stack([stored << 4 >> 4, stored >> 4], axis=1).reshape(-1)[:count]
    if type_.kind is Kind.BOOL:
        return np.not_equal(stored, 0)
    return np.require(stored.view(type_.dtype), requirements="A")


def _sparse_positions(sparsity: Sparsity, shape: Extents) -> Array:
    """Where in the flattened tensor each stored element belongs.

    The axes in `block_map` are each split in two, the inner parts being numbered after the tensor's own
    axes. Level i then walks axis `traversal_order[i]`, either whole or by listing the indices in use.
    """
    order, blocked, levels = sparsity.traversal_order, sparsity.block_map, sparsity.levels
    rank = len(shape)
    is_sound = len(levels) == len(order) and sorted(order) == list(range(rank + len(blocked)))
    is_sound &= len(set(blocked) & set(range(rank))) == len(blocked)
    require(is_sound, "its sparse layout does not list each axis once")
    extents, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)].dense_size or 0
        require(block > 0 and shape[axis] % block == 0, f"sparse blocks of {block} do not tile axis {axis}")
        extents.append(block)
        steps.append(steps[axis])
        extents[axis], steps[axis] = shape[axis] // block, steps[axis] * block
    positions = np.zeros(min(1, math.prod(shape)), np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.dense_size is not None:
            positions = np.add.outer(positions, np.arange(extents[axis]) * steps[axis]).reshape(-1)
            continue
        counts: Array = np.diff(np.array(level.segments, np.int64))
        indices = np.array(level.indices, np.int64)
        is_sound = len(counts) == len(positions) and bool(np.all((counts >= 0) & (counts <= extents[axis])))
        require(is_sound and counts.sum() == len(indices), "its sparse segments do not match its indices")
        require(np.all((indices >= 0) & (indices < extents[axis])), "a sparse index is out of range")
        positions = np.repeat(positions, counts) + indices * steps[axis]
    return positions
