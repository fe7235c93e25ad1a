"""Operations that find elements and say where they are: the largest, the true, the distinct."""

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L3
from nnsched.graph.structure import check_size
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.movement import INDEX_KINDS, MOVABLE, check_quantization_kept, since
from nnsched.ops.numeric import I32, I64
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Types


def _top_shapes(call: Call) -> list[Extents]:
    shape, k = call.shape(), call["k"]
    require(shape and 0 <= k <= shape[-1], f"the last axis of {call.input()} has no {k} largest elements")
    index = call.outputs[1].kind
    require(shape[-1] - 1 <= np.iinfo(index.dtype).max, f"{index} cannot index an extent of {shape[-1]}")
    return [(*shape[:-1], k)] * 2


def _top(call: Call, data: Array) -> list[Array]:
    # A stable sort read from its end has the later of two equals first. Negation could overflow.
    mirrored = call["lower_index_first"]
    order = np.argsort(data[..., ::-1] if mirrored else data, kind="stable")[..., ::-1][..., : call["k"]]
    indices = data.shape[-1] - 1 - order if mirrored else order
    return [np.take_along_axis(data, indices, -1), indices]


def _where(call: Call, condition: Array) -> Array:
    true = condition != call.input().zero_point
    check_size(call.output.with_shape((int(np.count_nonzero(true)), condition.ndim)))
    return np.argwhere(true)


def _unique(call: Call, data: Array) -> list[Array]:
    """The distinct values in order of first appearance, and the position of each element among them."""
    _, firsts, sorted_positions = np.unique(data, return_index=True, return_inverse=True, equal_nan=False)
    appearance = np.argsort(firsts)
    return [data[firsts[appearance]], np.argsort(appearance)[sorted_positions]]


def _unique_rows(call: Call, rows: Array) -> list[Array]:
    """Where each distinct row first appears, the position of each row among those, and their counts."""
    _, firsts, positions, counts = np.unique(
        rows, return_index=True, return_inverse=True, return_counts=True, axis=0
    )
    order = np.arange(len(firsts)) if call["ascending"] else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[positions.ravel()], counts[order]]


SIGNATURES = (
    Signature(
        name="TOPK_V2",
        size_attrs=("k",),
        inputs="input",
        # Of two equal elements NNAPI puts the one with the higher index first, and LiteRT the lower.
        attrs={"k": Attr(Param.INT), "lower_index_first": Attr(Param.BOOL, False)},
        outputs=(2,),
        types=[
            Types((kind,), (kind, index), since(L3, int32=L3).get(kind) if index is I32 else None)
            for index in (*INDEX_KINDS, Kind.INT16)
            for kind in MOVABLE
        ],
        forms=[Form("input k", L3)],
        nnapi_max_rank=None,
        check=lambda call: check_quantization_kept(call, 0),
        level=lambda call: None if call["k"] == 0 else L3,
        shapes=_top_shapes,
        reference=_top,
    ),
    Signature(
        name="WHERE",
        inputs="condition",
        types=[Types((kind,), (index,), None) for index in (I64, I32) for kind in MOVABLE],
        shapes=lambda call: [(None, len(call.shape()))],
        reference=_where,
    ),
    Signature(
        name="UNIQUE",
        inputs="input",
        ranks={"input": 1},
        outputs=(2,),
        types=[Types((kind,), (kind, index), None) for index in INDEX_KINDS for kind in MOVABLE],
        check=lambda call: check_quantization_kept(call, 0),
        shapes=lambda call: [(None,), call.shape()],
        reference=_unique,
    ),
    Signature(
        name="UNIQUE_ROWS",
        inputs="input",
        ranks={"input": 2},
        attrs={"ascending": Attr(Param.BOOL, False)},
        outputs=(3,),
        types=[Types((kind,), (I64, I64, I64), None) for kind in MOVABLE],
        shapes=lambda call: [(None,), call.shape()[:1], (None,)],
        reference=_unique_rows,
    ),
)
