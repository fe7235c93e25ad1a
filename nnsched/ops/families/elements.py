"""Reads and writes of single elements or slices, at indices that may count from the end."""

from enum import IntEnum

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.families.gathering import addressed_shape
from nnsched.ops.movement import axis_of, check_indices, check_quantization_kept, indexed_types, replaced
from nnsched.ops.signature import Attr, Call, Param, Signature


class Combine(IntEnum):
    """What an update does with the element that it finds."""

    REPLACE = 0
    ADD = 1
    MUL = 2
    MAX = 3
    MIN = 4


_FUNCTIONS = dict(zip(list(Combine)[1:], (np.add, np.multiply, np.maximum, np.minimum), strict=True))
_AXIS, _COMBINE = {"axis": Attr(Param.INT, 0)}, {"combine": Attr(Param.INT, Combine.REPLACE)}


def _from_the_start(indices: Array, extent: int) -> Array:
    wide = indices.astype(np.int64)
    positions = np.where((wide < 0) & (wide >= -extent), wide + extent, wide)
    check_indices(positions, extent)
    return positions


def _check_elements(call: Call) -> None:
    shape, indices, axis = call.shape(), call.shape(1), axis_of(call)
    pairs = zip(replaced(indices, axis), replaced(shape, axis), strict=False)
    fits = len(indices) == len(shape) and all(own <= extent for own, extent in pairs)
    require(fits, f"indices of {list(indices)} do not lie within {list(shape)}")


def _elements(call: Call, indices: Array) -> tuple[Array, ...]:
    """A numpy subscript: each index's own position, but for its value along the axis."""
    subscript, axis = list[Array](np.indices(indices.shape, sparse=True)), axis_of(call)
    subscript[axis] = _from_the_start(indices, call.shape()[axis])
    return tuple(subscript)


def _gather_shapes(call: Call) -> list[Extents]:
    _check_elements(call)
    return [call.shape(1)]


def _updated_shapes(call: Call, updates: Extents) -> list[Extents]:
    require(call["combine"] in set(Combine), f"there is no way to combine numbered {call['combine']}")
    plain = call.output.dtype.kind != "b" and not call.output.kind.is_quantized
    require(plain or not call["combine"], f"{call.output.kind} can only be replaced")
    require(call.shape(2) == updates, f"updates must have the shape {list(updates)}, not {call.input(2)}")
    return [call.shape()]


def _updated(call: Call, data: Array, subscript: tuple[Array, ...], updates: Array) -> Array:
    result = data.copy()
    if call["combine"]:
        _FUNCTIONS[call["combine"]].at(result, subscript, updates)
    else:
        result[subscript] = updates
    return result


def _update_slices(call: Call, data: Array, indices: Array, updates: Array) -> Array:
    require(indices.shape[-1], "indices must name at least one axis")
    subscript = tuple(_from_the_start(indices[..., at], data.shape[at]) for at in range(indices.shape[-1]))
    return _updated(call, data, subscript, updates)


_UPDATE_TYPES = indexed_types({}, lambda kind, index: (kind, index, kind))

SIGNATURES = (
    Signature(
        name="GATHER_ELEMENTS",
        inputs="input indices",
        attrs=_AXIS,
        types=indexed_types({}, lambda kind, index: (kind, index)),
        keeps_quantization=True,
        shapes=_gather_shapes,
        reference=lambda call, data, indices: data[_elements(call, indices)],
        work=lambda call: call.output.size,
    ),
    Signature(
        name="SCATTER_ELEMENTS",
        inputs="input indices updates",
        attrs={**_AXIS, **_COMBINE},
        types=_UPDATE_TYPES,
        check=lambda call: check_quantization_kept(call, 0, 2),
        shapes=lambda call: _updated_shapes(call, *_gather_shapes(call)),
        reference=lambda call, data, indices, updates: _updated(
            call, data, _elements(call, indices), updates
        ),
    ),
    Signature(
        name="UPDATE_ND",
        inputs="input indices updates",
        attrs=_COMBINE,
        types=_UPDATE_TYPES,
        check=lambda call: check_quantization_kept(call, 0, 2),
        shapes=lambda call: _updated_shapes(call, addressed_shape(call.shape(1), call.shape())),
        reference=_update_slices,
    ),
)
