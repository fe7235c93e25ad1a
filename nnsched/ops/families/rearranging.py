"""Operations that reorder or repeat a tensor's elements by a fixed rule.

Where numpy cannot give the result as a view, a `*_view` function gives one that has the result's
elements in the result's order, under another shape.
"""

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L2, L3, L7, FeatureLevel
from nnsched.graph.sizes import same
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import axis_of, check_indices, indexed_types, moved_types, replaced, since, vector
from nnsched.ops.numeric import normalized_axis
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, resizes_axis


def permutation(call: Call) -> Extents:
    rank = len(call.shape())
    if call["perm"] is None:
        return tuple(reversed(range(rank)))
    axes = tuple(normalized_axis(axis, rank) for axis in vector(call, "perm", rank))
    require(len(set(axes)) == rank, f"perm must name each axis once, but is {list(axes)}")
    return axes


def reversed_axes(call: Call) -> Extents:
    axes = tuple(normalized_axis(axis, len(call.shape())) for axis in vector(call, "axes"))
    require(len(set(axes)) == len(axes), f"axes names an axis twice: {list(axes)}")
    return axes


def _reverse_shapes(call: Call) -> list[Extents]:
    reversed_axes(call)
    return [call.shape()]


def _reverse_level(call: Call) -> FeatureLevel | None:
    return None if isinstance(call["axes"], tuple) and len(call["axes"]) != 1 else L7


def _reverse_sequence_shapes(call: Call) -> list[Extents]:
    batch_axis = axis_of(call, "batch_dim")
    require(axis_of(call, "seq_dim") != batch_axis, "seq_dim and batch_dim must differ")
    batch = call.shape()[batch_axis]
    require(call.shape(1) == (batch,), f"seq_lengths must have {batch} values, but is {call.input(1)}")
    return [call.shape()]


def _reverse_sequence(call: Call, data: Array, lengths: Array) -> Array:
    axes = axis_of(call, "batch_dim"), axis_of(call, "seq_dim")
    check_indices(lengths, data.shape[axes[1]] + 1, "sequence length")
    if not data.size:
        return data
    steps, ends = np.arange(data.shape[axes[1]]), lengths[:, None]
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    rows = np.arange(len(lengths))[:, None]
    return np.moveaxis(np.moveaxis(data, axes, (0, 1))[rows, sources], (0, 1), axes)


def _shuffle_shapes(call: Call) -> list[Extents]:
    channels, groups = call.shape()[axis_of(call)], call["num_groups"]
    require(groups > 0 and channels % groups == 0, f"{channels} channels do not make {groups} equal groups")
    return [call.shape()]


def channel_shuffle_view(call: Call, data: Array) -> Array:
    if not data.size:
        return data
    axis, groups = axis_of(call), call["num_groups"]
    return data.reshape(replaced(data.shape, axis, groups, -1)).swapaxes(axis, axis + 1)


def _tile_shapes(call: Call) -> list[Extents]:
    multiples = vector(call, "multiples", len(call.shape()))
    require(
        all(times >= 0 for times in multiples), f"multiples must not be negative, but is {list(multiples)}"
    )
    return [tuple(extent * times for extent, times in zip(call.shape(), multiples, strict=True))]


def tile_view(call: Call, data: Array) -> Array:
    if not call.output.size:
        return np.empty(call.output.extents, data.dtype)
    spaced = np.expand_dims(data, tuple(range(0, 2 * data.ndim, 2)))
    return np.broadcast_to(
        spaced, [n for pair in zip(call["multiples"], data.shape, strict=True) for n in pair]
    )


def _broadcast_shapes(call: Call) -> list[Extents]:
    source, shape = call.shape(), vector(call, "shape")
    pairs = zip(reversed(source), reversed(shape), strict=False)
    fits = len(source) <= len(shape) and all(
        same(extent, 1) or extent in (target, 1) for extent, target in pairs
    )
    require(fits, f"{call.input()} does not broadcast to {list(shape)}")
    return [shape]


SIGNATURES = (
    Signature(
        name="TRANSPOSE",
        traits=Trait.COPY,
        inputs="input",
        attrs={"perm": Attr(Param.INTS, None)},
        types=moved_types(since(L2)),
        forms=[Form("input perm", L2)],
        keeps_quantization=True,
        shapes=lambda call: [tuple(call.shape()[axis] for axis in permutation(call))],
        reference=lambda call, data: data.transpose(permutation(call)),
    ),
    Signature(
        name="REVERSE",
        traits=Trait.SHUFFLE,
        inputs="input",
        attrs={"axes": Attr(Param.INTS)},
        types=moved_types(since(L7, int32=L7)),
        forms=[Form("input axes", L7)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        level=_reverse_level,
        shapes=_reverse_shapes,
        reference=lambda call, data: np.flip(data, reversed_axes(call)) if data.ndim else data,
    ),
    Signature(
        name="REVERSE_SEQUENCE",
        inputs="input seq_lengths",
        attrs={"seq_dim": Attr(Param.INT), "batch_dim": Attr(Param.INT, 0)},
        types=indexed_types({}, lambda kind, index: (kind, index)),
        keeps_quantization=True,
        shapes=_reverse_sequence_shapes,
        reference=_reverse_sequence,
    ),
    Signature(
        name="CHANNEL_SHUFFLE",
        traits=Trait.SHUFFLE,
        inputs="input",
        attrs={"num_groups": Attr(Param.INT), "axis": Attr(Param.INT, -1)},
        types=moved_types(since(L3)),
        forms=[Form("input num_groups axis", L3)],
        keeps_quantization=True,
        shapes=_shuffle_shapes,
        reference=lambda call, data: channel_shuffle_view(call, data).reshape(data.shape),
    ),
    Signature(
        name="TILE",
        size_attrs=("multiples",),
        traits=Trait.COPY,
        mixes_rows=resizes_axis,
        inputs="input",
        attrs={"multiples": Attr(Param.INTS)},
        types=moved_types(since(L3, int32=L3)),
        forms=[Form("input multiples", L3)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        shapes=_tile_shapes,
        reference=lambda call, data: tile_view(call, data).reshape(call.output.extents),
    ),
    Signature(
        name="BROADCAST_TO",
        size_attrs=("shape",),
        traits=Trait.COPY,
        inputs="input",
        attrs={"shape": Attr(Param.INTS)},
        types=moved_types({}),
        keeps_quantization=True,
        shapes=_broadcast_shapes,
        reference=lambda call, data: np.broadcast_to(data, call.output.extents),
    ),
)
