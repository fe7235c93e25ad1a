"""Operations whose results are their input, read by other strides."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from nnsched.graph.sizes import same
from nnsched.graph.types import Extents
from nnsched.kernels.lowering.coding import dense_strides
from nnsched.ops.families.rearranging import permutation, reversed_axes
from nnsched.ops.families.slicing import picks_of, slices_of
from nnsched.ops.movement import axis_of, replaced
from nnsched.ops.signature import Call


class Selection(NamedTuple):
    """The elements of an output in their order, though perhaps in another shape. It counts in elements."""

    offset: int
    shape: Extents
    strides: Extents

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape, 1), strict=True)
        return all(same(extent, 1) or same(stride, dense) for extent, stride, dense in steps)


def broadcast_strides(shape: Extents, to: Extents, itemsize: int) -> Extents:
    """The strides by which a dense tensor is read, once it is stretched to a shape."""
    shape = (1,) * (len(to) - len(shape)) + shape
    steps = zip(shape, to, dense_strides(shape, itemsize), strict=True)
    return tuple(0 if same(own, 1) or own != wanted else stride for own, wanted, stride in steps)


def _permuted(shape: Extents, order: Sequence[int]) -> list[Selection]:
    strides = dense_strides(shape, 1)
    return [Selection(0, tuple(shape[at] for at in order), tuple(strides[at] for at in order))]


def _picked(call: Call, picks: Sequence[tuple[int | None, int, int | None, int]]) -> Selection:
    """Each pick is as `picks_of` gives it."""
    strides = dense_strides(call.shape(), 1)
    offset = sum(first * strides[axis] for axis, first, _, _ in picks if axis is not None)
    kept = [(n, step * strides[axis]) for axis, _, n, step in picks if axis is not None and n is not None]
    return Selection(offset, tuple(n for n, _ in kept), tuple(stride for _, stride in kept))


def _slice(call: Call) -> list[Selection]:
    parts = enumerate(slices_of(call))
    return [_picked(call, [(axis, each.start, each.stop - each.start, 1) for axis, each in parts])]


def _reverse(call: Call) -> list[Selection]:
    axes, extents = reversed_axes(call), enumerate(call.shape())
    return [_picked(call, [(at, n - 1, n, -1) if at in axes else (at, 0, n, 1) for at, n in extents])]


def _parts(call: Call, sizes: Sequence[int]) -> list[Selection]:
    axis, strides = axis_of(call), dense_strides(call.shape(), 1)
    return [
        Selection(start * strides[axis], replaced(call.shape(), axis, size), strides)
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]


def _split(call: Call) -> list[Selection]:
    return _parts(call, [type_.extents[axis_of(call)] for type_ in call.outputs])


def _broadcast(call: Call) -> list[Selection]:
    return [Selection(0, call.output.extents, broadcast_strides(call.shape(), call.output.extents, 1))]


def _tile(call: Call) -> list[Selection]:
    axes = list(zip(call["multiples"], call.shape(), dense_strides(call.shape(), 1), strict=True))
    shape = tuple(n for times, extent, _ in axes for n in (times, extent))
    return [Selection(0, shape, tuple(step for _, _, stride in axes for step in (0, stride)))]


def _channel_shuffle(call: Call) -> list[Selection]:
    axis, groups = axis_of(call), call["num_groups"]
    shape = replaced(call.shape(), axis, groups, call.shape()[axis] // groups)
    return _permuted(shape, (*range(axis), axis + 1, axis, *range(axis + 2, len(shape))))


def _depth_to_space(call: Call) -> list[Selection]:
    size = call["block_size"]
    if call["nchw"]:
        batch, depth, height, width = call.shape()
        return _permuted((batch, size, size, depth // size**2, height, width), (0, 3, 4, 1, 5, 2))
    batch, height, width, depth = call.shape()
    return _permuted((batch, height, width, size, size, depth // size**2), (0, 1, 3, 2, 4, 5))


def _space_to_depth(call: Call) -> list[Selection]:
    size = call["block_size"]
    if call["nchw"]:
        batch, depth, height, width = call.shape()
        return _permuted((batch, depth, height // size, size, width // size, size), (0, 3, 5, 1, 2, 4))
    batch, height, width, depth = call.shape()
    return _permuted((batch, height // size, size, width // size, size, depth), (0, 1, 3, 2, 4, 5))


SELECTIONS: dict[str, Callable[[Call], list[Selection]]] = {
    "TRANSPOSE": lambda call: _permuted(call.shape(), permutation(call)),
    "REVERSE": _reverse,
    "BROADCAST_TO": _broadcast,
    "TILE": _tile,
    "SLICE": _slice,
    "STRIDED_SLICE": lambda call: [_picked(call, picks_of(call))],
    "SPLIT": _split,
    "SPLIT_V": _split,
    "UNPACK": lambda call: _parts(call, [1] * len(call.outputs)),
    "CHANNEL_SHUFFLE": _channel_shuffle,
    "DEPTH_TO_SPACE": _depth_to_space,
    "SPACE_TO_DEPTH": _space_to_depth,
}
"""One selection for each output."""
