"""What the operations share that move elements about without computing with them."""

from collections.abc import Callable, Mapping

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.core.levels import L3, L4, FeatureLevel
from nnsched.graph.limits import MAX_RANK
from nnsched.graph.sizes import Size
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.numeric import F16, F32, I32, I64, QC8, QI8, QU8, normalized_axis, uniform_types
from nnsched.ops.signature import Call, Types

Levels = Mapping[Kind, FeatureLevel]

MOVABLE = tuple(kind for kind in Kind if kind is not QC8)
"""Per-channel scales would have to move with their axis."""
INDEX_KINDS = (I32, I64)


def since(level: FeatureLevel, *, int32: FeatureLevel | None = None) -> Levels:
    """The usual history: float32 and quint8 from the start, float16 from level 3 and qint8 from 4."""
    levels = {F32: level, F16: max(level, L3), QU8: level, QI8: max(level, L4)}
    return {**levels, I32: int32} if int32 else levels


def moved_types(levels: Levels) -> list[Types]:
    """Every kind in and the same kind out. Those without a level are beyond NNAPI."""
    return uniform_types(levels, *MOVABLE)


def indexed_types(levels: Levels, inputs: Callable[[Kind, Kind], tuple[Kind, ...]]) -> list[Types]:
    """Likewise, with indices among the inputs, which are `inputs(kind of data, kind of indices)`."""
    return [
        Types(inputs(kind, index), (kind,), levels.get(kind) if index is I32 else None)
        for index in (*INDEX_KINDS, Kind.INT16)
        for kind in MOVABLE
    ]


def check_quantization_kept(call: Call, *positions: int) -> None:
    """Requires the first output to share its scale and zero point with these inputs."""
    if call.output.kind.is_quantized:
        kept = all(call.input(at).quantization == call.output.quantization for at in positions)
        require(kept, "the output must have the scale and zero point of the input")


def vector(call: Call, name: str, length: int | None = None, *, limit: int = 2 * MAX_RANK) -> Extents:
    """An attribute that must be a flat list of integers, of this length if one is given."""
    values: Extents = call[name]
    require(len(values) <= limit, f"{name} has {len(values)} values, which is more than it can use")
    require(not any(isinstance(value, tuple) for value in values), f"{name} must have rank 1")
    require(length in (None, len(values)), f"{name} must have {length} values, not {len(values)}")
    return values


def amounts(call: Call, name: str, axes: int) -> tuple[tuple[int, int], ...]:
    """An attribute that must give each of so many axes an amount before and an amount after."""
    pairs: tuple[tuple[int, int], ...] = call[name]
    fits = len(pairs) == axes and all(
        isinstance(pair, tuple) and [isinstance(amount, int | Size) for amount in pair] == [True, True]
        for pair in pairs
    )
    require(fits, f"{name} must have the shape [{axes}, 2]")
    require(
        all(amount >= 0 for pair in pairs for amount in pair), f"{name} must not be negative, but is {pairs}"
    )
    return pairs


def axis_of(call: Call, name: str = "axis") -> int:
    """An attribute that names an axis of the first input, counted from the front."""
    return normalized_axis(call[name], len(call.shape()))


def replaced(shape: Extents, axis: int, *extents: int) -> Extents:
    """The shape with these extents, or with none, in place of one axis."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def remaining_shape(call: Call, shape: Extents) -> Extents:
    """When no axis is left, NNAPI gives the shape [1]. With `to_scalar` it is [], as in LiteRT."""
    return shape if shape or call["to_scalar"] else (1,)


def check_single(call: Call, position: int, name: str) -> None:
    require(call.input(position).size == 1, f"{name} must be one value, not {call.input(position)}")


def check_indices(indices: Array, extent: int, what: str = "index") -> None:
    """numpy would count a negative index from the end."""
    outside = (indices < 0) | (indices >= extent)
    if outside.any():
        raise BadDataError(f"{what} {indices[outside].flat[0]} is out of range for an extent of {extent}")


def zeros(call: Call) -> Array:
    """The call's output, with every element standing for zero."""
    return np.full(call.output.extents, zero_of(call), call.output.dtype)


def zero_of(call: Call) -> int:
    """The stored value that stands for zero in the call's output."""
    return call.output.zero_point if call.output.kind.is_quantized else 0
