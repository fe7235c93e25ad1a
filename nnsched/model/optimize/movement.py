"""Moves elements about with the fewest and plainest operations: those that undo each other vanish."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.optimize.extents import Dim, Dims, Unknown, factors, product
from nnsched.model.optimize.shapes import listed, reshaped_dims
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait

RESHAPES = kinds_with(Trait.RESHAPE)

Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def transposed(value: Value, order: Sequence[int]) -> Value:
    """Axis i of the result is axis `order[i]` of the value."""
    straight = list(range(len(order)))
    fits = sorted(order) == straight and value.type.rank in (None, len(order))
    require(fits, f"{list(order)} is not an order of the axes of {value.type}")
    if node := value.made_by("TRANSPOSE"):
        value, order = node.source, [node["perm"][axis] for axis in order]
    return value if list(order) == straight else value.apply("TRANSPOSE", perm=tuple(order))


def moved_axis(value: Value, source: int, target: int) -> Value:
    order = list(range(value.rank))
    order.insert(normalized_axis(target, value.rank), order.pop(normalized_axis(source, value.rank)))
    return transposed(value, order)


def reshaped(value: Value, dims: Sequence[Dim]) -> Value:
    if result := try_reshaped(value, tuple(dims)):
        return result
    builder = value.builder
    builder.offer_extents(value)
    if sum(not builder.can_read(dim) for dim in dims) <= 1:
        return value.apply(
            "RESHAPE", shape=builder.vector([dim if builder.can_read(dim) else -1 for dim in dims])
        )
    parts = [
        factors(dim) if isinstance(dim, Unknown) and not builder.can_read(dim) else (dim,) for dim in dims
    ]
    readable = [each if all(map(builder.can_read, each)) else (-1,) for each in parts]
    require(readable.count((-1,)) <= 1, "too many of its extents are unknown")
    extents = [reduce(Value.__mul__, (builder.vector([dim]) for dim in each)) for each in readable]
    return value.apply("RESHAPE", shape=joined(extents, 0))


def try_reshaped(value: Value, dims: Dims) -> Value | None:
    """None if that takes shape arithmetic at run time."""
    sources = [value]
    while len(sources) < 4 and (node := sources[-1].made_by(*RESHAPES)):
        sources.append(node.source)
    for source in reversed(sources):
        if source.known_dims == dims:
            return source
    return next(filter(None, (_reshaped_directly(source, dims) for source in reversed(sources))), None)


def _reshaped_directly(value: Value, dims: Dims) -> Value | None:
    def stated(extents: Sequence[Dim]) -> list[int] | None:
        shape = [-1 if isinstance(dim, Unknown) else dim for dim in extents]
        return shape if shape.count(-1) <= (0 not in dims) else None

    if (shape := stated(dims)) is not None:
        return value.apply("RESHAPE", shape=shape)
    source = value.known_dims or ()
    for axis in range(max(len(dims), len(source))):
        if dims == (*source[:axis], 1, *source[axis:]):
            return value.apply("EXPAND_DIMS", axis=axis)
        if source == (*dims[:axis], 1, *dims[axis:]):
            return value.apply("SQUEEZE", axes=(axis,))
    kept = [isinstance(dim, Unknown) and source[at : at + 1] == (dim,) for at, dim in enumerate(dims)]
    shape = stated([0 if same else dim for same, dim in zip(kept, dims, strict=True)])
    return None if shape is None or 0 in dims else value.apply("RESHAPE", shape=shape, copy_zeros=True)


def reshaped_by(value: Value, shape: Any, copy_zeros: bool = False) -> Value:
    """`shape` is as a RESHAPE takes it: a list or a value, which may hold -1."""
    items = listed(shape)
    if items is not None and None not in items:
        dims = reshaped_dims(value.known_dims, items, copy_zeros)
        sizes = product(dims), product(value.known_dims or ())
        misfit = value.type.is_static and isinstance(sizes[0], int) and sizes[0] != sizes[1]
        if not misfit and (result := try_reshaped(value, dims)):
            return result
    return value.apply("RESHAPE", shape=shape, copy_zeros=copy_zeros)


def expanded(value: Value, *axes: int) -> Value:
    """With extents of 1 at these positions in the result."""
    if value.known_dims is None and (len(axes) == 1 or min(axes, default=0) >= 0):
        for axis in sorted(axes):
            value = value.apply("EXPAND_DIMS", axis=axis)
        return value
    rank = value.rank + len(axes)
    for axis in sorted(normalized_axis(axis, rank) for axis in axes):
        dims = (*value.dims[:axis], 1, *value.dims[axis:])
        value = try_reshaped(value, dims) or value.apply("EXPAND_DIMS", axis=axis)
    return value


def with_rank(value: Value, rank: int) -> Value:
    """With the leading extents of 1 that broadcasting would give it."""
    return expanded(value, *range(rank - value.rank))


def squeezed(value: Value, *axes: int) -> Value:
    if value.known_dims is not None:
        gone = {normalized_axis(axis, value.rank) for axis in axes}
        dims = tuple(dim for axis, dim in enumerate(value.dims) if axis not in gone)
        if all(value.dims[axis] == 1 for axis in gone) and (result := try_reshaped(value, dims)):
            return result
    return value.apply("SQUEEZE", axes=axes, to_scalar=True)


def sliced(value: Value, ranges: dict[int, slice]) -> Value:
    """By axis, with the meaning that Python gives a slice."""
    named = {normalized_axis(axis, value.rank): each for axis, each in ranges.items()}
    slices = [_plainest(named.get(axis, slice(None)), dim) for axis, dim in enumerate(value.dims)]
    if all(each == slice(None, None, 1) for each in slices):
        return value
    return value.apply(
        "STRIDED_SLICE",
        begin=[each.start or 0 for each in slices],
        end=[each.stop or 0 for each in slices],
        strides=[each.step for each in slices],
        begin_mask=sum(1 << axis for axis, each in enumerate(slices) if each.start is None),
        end_mask=sum(1 << axis for axis, each in enumerate(slices) if each.stop is None),
    )


def _plainest(range_: slice, dim: Dim) -> slice:
    """Within 32 bits, and with None for a bound at the edge."""
    limit = 2**31 - 1
    start, stop, step = (
        each and max(-limit, min(each, limit)) for each in (range_.start, range_.stop, range_.step)
    )
    step = 1 if step is None else step
    require(step != 0, "a step must not be zero")
    if step > 0:
        start, stop = (
            start or None,
            None if stop is None or stop >= (dim if isinstance(dim, int) else limit) else stop,
        )
    return slice(start, stop, step)


def picked(value: Value, axis: int, index: int) -> Value:
    """One position along an axis, which is dropped."""
    extent = value.dims[normalized_axis(axis, value.rank)]
    inside = not isinstance(extent, int) or -extent <= index < extent
    require(inside, f"index {index} is out of range for an extent of {extent}")
    return squeezed(sliced(value, {axis: slice(index, index + 1 or None)}), axis)


def joined(parts: Sequence[Value], axis: int) -> Value:
    filled = [
        part for part in parts if part.known_dims is None or part.dims[normalized_axis(axis, part.rank)] != 0
    ]
    first, *others = filled or parts
    return first.apply("CONCATENATION", *others, axis=axis) if others else first


def padded(value: Value, margins: dict[int, tuple[int, int]]) -> Value:
    """With zeros, by axis. A negative margin cuts."""
    cuts = {axis: slice(max(0, -before), min(0, after) or None) for axis, (before, after) in margins.items()}
    pairs = [tuple(max(0, each) for each in margins.get(axis, (0, 0))) for axis in range(value.rank)]
    return sliced(value.apply("PAD", paddings=pairs) if any(map(any, pairs)) else value, cuts)


def cast(value: Value, kind: Kind) -> Value:
    return value if value.kind is kind else value.apply("CAST", to=kind)


def shape(value: Value) -> Value:
    return value.apply("SHAPE", to=Kind.INT64)


def extent(value: Value, axis: int) -> Value:
    """A scalar."""
    if value.known_dims is None:
        extents = shape(value) if axis >= 0 else shape(value).apply("REVERSE", axes=(0,))
        return extents.apply("GATHER", max(axis, ~axis))
    return shape(value).apply("GATHER", normalized_axis(axis, value.rank))
