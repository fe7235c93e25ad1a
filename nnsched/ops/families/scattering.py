"""Operations that write a tensor at positions that are data themselves."""

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents, Shape
from nnsched.ops.families.gathering import addressed_shape, coordinates
from nnsched.ops.movement import check_quantization_kept, check_single, indexed_types, vector
from nnsched.ops.numeric import F16, F32, I32, I64, real, store
from nnsched.ops.signature import Attr, Call, Param, Signature, Types


def _scatter_shapes(call: Call) -> list[Extents]:
    shape = vector(call, "shape")
    addressed = addressed_shape(call.shape(), shape)
    require(call.shape()[-1] > 0, "indices must name at least one axis")
    require(call.shape(1) == addressed, f"updates must have the shape {list(addressed)}, not {call.input(1)}")
    return [shape]


def _scatter(call: Call, indices: Array, updates: Array) -> Array:
    """Updates to one position add up."""
    values = real(updates, call.input(1))
    sums = np.zeros(call.output.extents, values.dtype)
    np.add.at(sums, coordinates(indices, sums.shape), values)
    return store(sums, call.output)


def _sparse_shapes(call: Call) -> list[Extents]:
    shape, indices = vector(call, "output_shape"), call.shape()
    count, rank = (*indices, 1, 1)[:2]
    fits = len(indices) <= 2 and rank == len(shape) > 0
    require(fits, f"indices of {list(indices)} do not address the elements of {list(shape)}")
    require(call.shape(1) in ((), (count,)), f"values must be one or {count} values, not {call.input(1)}")
    check_single(call, 2, "default_value")
    return [shape]


def _sparse_to_dense(call: Call, indices: Array, values: Array, default_value: Array) -> Array:
    dense = np.full(call.output.extents, default_value.reshape(()))
    dense[coordinates(indices.reshape(-1, dense.ndim), dense.shape)] = values
    return dense


def _segment_shapes(call: Call) -> list[Shape]:
    fits = call.shape()[:1] == call.shape(1)
    require(fits, f"segment_ids must have one value for each row of {call.input()}")
    return [(None, *call.shape()[1:])]


def _segment_sum(call: Call, data: Array, segment_ids: Array) -> Array:
    gapless = not segment_ids[:1].any() and np.isin(np.diff(segment_ids), (0, 1)).all()
    require(gapless, "segment_ids must start at 0, and rise by at most 1 from row to row")
    values = real(data, call.input())
    sums = np.zeros((segment_ids.max(initial=-1) + 1, *data.shape[1:]), values.dtype)
    np.add.at(sums, segment_ids, values)
    return sums


SIGNATURES = (
    Signature(
        name="SCATTER_ND",
        size_attrs=("shape",),
        inputs="indices updates",
        attrs={"shape": Attr(Param.INTS)},
        types=indexed_types({}, lambda kind, index: (index, kind)),
        shapes=_scatter_shapes,
        reference=_scatter,
    ),
    Signature(
        name="SPARSE_TO_DENSE",
        inputs="indices values default_value",
        attrs={"output_shape": Attr(Param.INTS)},
        types=indexed_types({}, lambda kind, index: (index, kind)),
        check=lambda call: check_quantization_kept(call, 1, 2),
        shapes=_sparse_shapes,
        reference=_sparse_to_dense,
    ),
    Signature(
        name="SEGMENT_SUM",
        inputs="data segment_ids",
        ranks={"segment_ids": 1},
        types=[Types((kind, index), (kind,), None) for index in (I32, I64) for kind in (F32, F16, I32, I64)],
        shapes=_segment_shapes,
        reference=_segment_sum,
    ),
)
