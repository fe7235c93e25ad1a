"""Operations that take a regular part of a tensor, or overwrite one."""

from types import EllipsisType

import numpy as np

from nnsched.core.errors import require
from nnsched.core.levels import L2, L3, FeatureLevel
from nnsched.graph.graph import FromTensor
from nnsched.graph.sizes import clamped, divide_up, larger, less
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import (
    check_quantization_kept,
    indexed_types,
    moved_types,
    remaining_shape,
    since,
    vector,
)
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait

_MASKS = ("begin_mask", "end_mask", "shrink_axis_mask", "ellipsis_mask", "new_axis_mask")


def slices_of(call: Call) -> list[slice]:
    shape, slices = call.shape(), []
    begins, sizes = vector(call, "begin", len(shape)), vector(call, "size", len(shape))
    for extent, begin, size in zip(shape, begins, sizes, strict=True):
        end = extent if size == -1 else begin + size
        require(0 <= begin <= end <= extent, f"a size of {size} from {begin} leaves an extent of {extent}")
        slices.append(slice(begin, end))
    return slices


def subscript_of(call: Call) -> tuple[slice | int | EllipsisType | None, ...]:
    """What a STRIDED_SLICE would be in numpy's square brackets. Its ellipsis keeps the result a view."""
    shape, begins = call.shape(), vector(call, "begin")
    count = len(begins)
    ends = vector(call, "end", count)
    strides = (1,) * count if call["strides"] is None else vector(call, "strides", count)
    marked = {mask: {at for at in range(count) if call[mask] >> at & 1} for mask in _MASKS}
    require(len(marked["ellipsis_mask"]) <= 1, "ellipsis_mask may have only one bit set")
    unnamed = len(shape) - count + len(marked["ellipsis_mask"] | marked["new_axis_mask"])
    require(unnamed >= 0, f"begin names more axes than {call.input()} has")
    items: list[slice | int | EllipsisType | None] = []
    axis = 0
    for at, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if at in marked["ellipsis_mask"]:
            items.append(...)
            axis += unnamed
            continue
        if at in marked["new_axis_mask"]:
            items.append(None)
            continue
        require(stride != 0, "a stride must not be zero")
        extent, axis = shape[axis], axis + 1
        start = None if at in marked["begin_mask"] else begin
        if at in marked["shrink_axis_mask"]:
            require(stride > 0, f"an axis that is dropped needs a positive stride, not {stride}")
            index = start or 0
            require(-extent <= index < extent, f"index {index} is out of range for an extent of {extent}")
            items.append(index)
        elif at in marked["end_mask"]:
            items.append(slice(start, None, stride))
        elif call["offset"]:
            first = start_and_count(slice(start, None, stride), extent)[0]
            items.append(slice(start, first + end if first + end >= 0 else -extent - 1, stride))
        else:
            items.append(slice(start, end, stride))
    return tuple(items) if marked["ellipsis_mask"] else (*items, ...)


def start_and_count(part: slice, extent: int) -> tuple[int, int]:
    """The first element that a slice takes and how many, by Python's rules."""
    step = part.step or 1
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def edge(given: int | None, default: int) -> int:
        return default if given is None else clamped(given + extent * less(given, 0), low, high)

    start, stop = edge(part.start, low if step > 0 else high), edge(part.stop, high if step > 0 else low)
    return start, divide_up(larger(stop - start if step > 0 else start - stop, 0), abs(step))


def picks_of(call: Call) -> list[tuple[int | None, int, int | None, int]]:
    """For each item of the subscript: the input's axis, the first element, their number, and the step.

    A new axis has no axis of the input, and one that is dropped has no number.
    """
    shape, items = call.shape(), list(subscript_of(call))
    gap, named = [item is ... for item in items].index(True), sum(item is not None for item in items) - 1
    items[gap : gap + 1] = [slice(None)] * (len(shape) - named)
    picks: list[tuple[int | None, int, int | None, int]] = []
    axes = iter(enumerate(shape))
    for item in items:
        if item is None or item is ...:
            picks.append((None, 0, 1, 0))
            continue
        axis, extent = next(axes)
        if isinstance(item, slice):
            picks.append((axis, *start_and_count(item, extent), item.step or 1))
        else:
            picks.append((axis, item + extent * less(item, 0), None, 0))
    return picks


def _strided_shapes(call: Call) -> list[Extents]:
    return [remaining_shape(call, tuple(count for _, _, count, _ in picks_of(call) if count is not None))]


def _strided_level(call: Call) -> FeatureLevel | None:
    """NNAPI wants every axis named, and a range of one element on those that are dropped."""
    if not call.input().is_static or any(isinstance(value, FromTensor) for value in call.attrs.values()):
        return L2
    if len(call["begin"]) != len(call.shape()):
        return None
    strides = call["strides"] or (1,) * len(call.shape())
    ranges = zip(call.shape(), call["begin"], call["end"], strides, strict=True)
    for axis, (extent, begin, end, stride) in enumerate(ranges):
        if call["shrink_axis_mask"] >> axis & 1 and end != begin + 1:
            start = None if call["begin_mask"] >> axis & 1 else begin
            stop = None if call["end_mask"] >> axis & 1 else end
            if len(range(extent)[start : stop : stride or 1]) != 1:
                return None
    return L2


def _update_shapes(call: Call) -> list[Extents]:
    shape, update = call.shape(), call.shape(1)
    fits = len(update) == len(shape) and all(a <= b for a, b in zip(update, shape, strict=True))
    require(fits, f"the update {call.input(1)} does not fit into {call.input()}")
    require(
        call.shape(2) == (len(shape),), f"start_indices must have one value for each of {len(shape)} axes"
    )
    return [shape]


def _update(call: Call, data: Array, update: Array, start_indices: Array) -> Array:
    """By definition, a start that would push the update over an edge is moved back to that edge."""
    starts = np.clip(start_indices, 0, np.subtract(data.shape, update.shape)).tolist()
    result = data.copy()
    result[tuple(slice(start, start + n) for start, n in zip(starts, update.shape, strict=True))] = update
    return result


def _may_reverse(call: Call, axis: int) -> bool:
    if isinstance(strides := call["strides"] or (), FromTensor):
        return True
    by_position = not (call["ellipsis_mask"] or call["new_axis_mask"])
    return min(strides[axis : axis + 1] if by_position else strides, default=1) < 0


SIGNATURES = (
    Signature(
        name="SLICE",
        size_attrs=("begin", "size"),
        traits=Trait.COPY,
        inputs="input",
        attrs={"begin": Attr(Param.INTS), "size": Attr(Param.INTS)},
        types=moved_types(since(L3, int32=L3)),
        forms=[Form("input begin size", L3)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        shapes=lambda call: [tuple(each.stop - each.start for each in slices_of(call))],
        reference=lambda call, data: data[(*slices_of(call), ...)],
    ),
    Signature(
        name="STRIDED_SLICE",
        size_attrs=("begin", "end"),
        traits=Trait.COPY,
        mixes_rows=_may_reverse,
        inputs="input",
        attrs={
            "begin": Attr(Param.INTS),
            "end": Attr(Param.INTS),
            "strides": Attr(Param.INTS, None),
            **dict.fromkeys(_MASKS, Attr(Param.INT, 0)),
            "offset": Attr(Param.BOOL, False),  # Whether `end` counts from `begin`.
            "to_scalar": Attr(Param.BOOL, False),
        },
        types=moved_types(since(L2)),
        forms=[Form("input begin end strides begin_mask end_mask shrink_axis_mask", L2)],
        keeps_quantization=True,
        level=_strided_level,
        shapes=_strided_shapes,
        reference=lambda call, data: data[subscript_of(call)].reshape(call.output.extents),
    ),
    Signature(
        name="DYNAMIC_UPDATE_SLICE",
        traits=Trait.COPY,
        inputs="input update start_indices",
        types=indexed_types({}, lambda kind, index: (kind, kind, index)),
        check=lambda call: check_quantization_kept(call, 0, 1),
        shapes=_update_shapes,
        reference=_update,
    ),
)
