"""Operations that read a tensor at positions that are data themselves."""

import math

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L1, L3, L4
from nnsched.graph.quantization import scales
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import (
    axis_of,
    check_indices,
    check_quantization_kept,
    indexed_types,
    since,
    zeros,
)
from nnsched.ops.numeric import F16, F32, I32, QC8, QI8, QS8, QU8
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types


def _output_size(call: Call) -> int:
    """The rest of a large table is not touched."""
    return call.output.size


def _batch_rank(call: Call) -> int:
    """How many leading axes the input of a GATHER shares with its indices."""
    shape, indices, given = call.shape(), call.shape(1), call["batch_dims"]
    count: int = given + len(indices) if given < 0 else given
    fits = 0 <= count <= min(axis_of(call), len(indices)) and shape[:count] == indices[:count]
    require(
        fits, f"{call.input()} and {call.input(1)} do not share {given} axes ahead of axis {call['axis']}"
    )
    return count


def _gather_shapes(call: Call) -> list[Extents]:
    shape, axis = call.shape(), axis_of(call)
    return [(*shape[:axis], *call.shape(1)[_batch_rank(call) :], *shape[axis + 1 :])]


def _gather(call: Call, data: Array, indices: Array) -> Array:
    axis, shared = axis_of(call), _batch_rank(call)
    check_indices(indices, data.shape[axis])
    if not call.output.size:
        return zeros(call)
    if not shared:
        return np.take(data, indices, axis)
    batch, between = math.prod(data.shape[:shared]), math.prod(data.shape[shared:axis])
    rows = data.reshape(batch, between, data.shape[axis], -1)
    return np.take_along_axis(rows, indices.reshape(batch, 1, -1, 1), 2).reshape(call.output.extents)


def coordinates(indices: Array, shape: Extents) -> tuple[Array, ...]:
    """A numpy subscript for the positions in `shape` that lie along the last axis of `indices`."""
    subscript = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    for along, extent in zip(subscript, shape, strict=False):
        check_indices(along, extent)
    return subscript


def addressed_shape(indices: Extents, shape: Extents) -> Extents:
    """The shape of all that such indices address in a tensor of this shape."""
    fits = bool(indices) and indices[-1] <= len(shape)
    require(fits, f"indices of {list(indices)} do not address a tensor of {list(shape)}")
    return (*indices[:-1], *shape[indices[-1] :])


def _gather_nd(call: Call, data: Array, indices: Array) -> Array:
    return np.broadcast_to(data[coordinates(indices, data.shape)], call.output.extents)


def _check_embedding(call: Call) -> None:
    require(call.input(1).rank not in (0, 1), f"values must have rank 2 or more, but is {call.input(1)}")
    check_quantization_kept(call, 1)


def _embedding_shapes(call: Call) -> list[Extents]:
    _check_embedding(call)
    return [(*call.shape(), *call.shape(1)[1:])]


def _embedding(call: Call, lookups: Array, values: Array) -> Array:
    check_indices(lookups, len(values), "lookup")
    table, rows = call.input(1), values[lookups]
    if table.kind is call.output.kind:
        return rows
    scale = np.broadcast_to(scales(table, values.ndim), values.shape)[lookups]
    return np.asarray((rows.astype(np.float64) - table.zero_point) * scale)


def _hashtable_shapes(call: Call) -> list[Extents]:
    keys, values = call.shape(1), call.shape(2)
    require(values[:1] == keys, f"there are {keys[0]} keys, but values is {call.input(2)}")
    return [(*call.shape(), *values[1:]), call.shape()]


def _hashtable(call: Call, lookups: Array, keys: Array, values: Array) -> list[Array]:
    require(np.all(keys[:-1] <= keys[1:]), "keys must be in ascending order")
    rows = np.searchsorted(keys, lookups)
    hits = rows < np.searchsorted(keys, lookups, "right")
    found = np.zeros(call.output.extents, values.dtype)  # Stored zeros, whatever the zero point.
    found[hits] = values[rows[hits]]
    return [found, hits]


SIGNATURES = (
    Signature(
        name="GATHER",
        traits=Trait.COPY,
        inputs="input indices",
        attrs={"axis": Attr(Param.INT, 0), "batch_dims": Attr(Param.INT, 0)},
        types=indexed_types(since(L3, int32=L3), lambda kind, index: (kind, index)),
        forms=[Form("input axis indices", L3)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        level=lambda call: None if call.input(1).rank == 0 else L3,
        shapes=_gather_shapes,
        reference=_gather,
        work=_output_size,
    ),
    Signature(
        name="GATHER_ND",
        traits=Trait.COPY,
        inputs="input indices",
        types=indexed_types({}, lambda kind, index: (kind, index)),
        keeps_quantization=True,
        shapes=lambda call: [addressed_shape(call.shape(1), call.shape())],
        reference=_gather_nd,
        work=_output_size,
    ),
    Signature(
        name="EMBEDDING_LOOKUP",
        traits=Trait.COPY,
        inputs="lookups values",
        ranks={"lookups": 1},
        types=[
            *indexed_types({F32: L1, I32: L3, QU8: L3, F16: L4, QI8: L4}, lambda kind, index: (index, kind)),
            *(Types((I32, table), (F32,), None) for table in (QI8, QU8, QS8, QC8)),
        ],
        forms=[Form("lookups values", L1)],
        nnapi_max_rank=None,
        check=_check_embedding,
        shapes=_embedding_shapes,
        reference=_embedding,
        work=_output_size,
    ),
    Signature(
        name="HASHTABLE_LOOKUP",
        inputs="lookups keys values",
        ranks={"lookups": 1, "keys": 1},
        outputs=(2,),
        types=[Types((I32, I32, kind), (kind, QU8), L1) for kind in (F32, I32, QU8)],
        forms=[Form("lookups keys values", L1)],
        nnapi_max_rank=None,
        check=lambda call: check_quantization_kept(call, 2),
        shapes=_hashtable_shapes,
        reference=_hashtable,
        work=_output_size,
    ),
)
