"""Operators that reshape, reorder, cut or join."""

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.optimize import extents
from nnsched.model.optimize.movement import (
    cast,
    expanded,
    extent,
    joined,
    reshaped_by,
    shape,
    sliced,
    squeezed,
    transposed,
    try_reshaped,
    with_rank,
)
from nnsched.model.optimize.shapes import listed
from nnsched.model.optimize.values import Value

END = 2**63 - 1


def by_axis(amounts: Value, axes: Value | None, defaults: Value) -> Value:
    """An entry for each axis, from those for the axes named; by default the first ones."""
    return defaults.apply(
        "SCATTER_ELEMENTS", axes or positions(extent(amounts, 0)), cast(amounts, defaults.kind)
    )


def _flatten(op: Operator) -> Value:
    x, axis = op.input(), op["axis"]
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    if result := try_reshaped(x, (extents.product(x.dims[:axis]), extents.product(x.dims[axis:]))):
        return result
    halves = (sliced(shape(x), {0: half}) for half in (slice(axis), slice(axis, None)))
    return reshaped_by(x, joined([half.apply("REDUCE_PROD", axes=(0,)) for half in halves], 0))


def _squeeze(op: Operator) -> Value:
    x, axes = op.input(), op.argument("axes")
    if axes and axes.array is None:
        return x.apply("SQUEEZE", axes=axes, to_scalar=True)
    named = op.known(axes, "axes") if axes else []
    return squeezed(x, *np.ravel(named).tolist()) if named != [] else x.apply("SQUEEZE", to_scalar=True)


def _unsqueeze(op: Operator) -> Value:
    x, axes = op.input(), op.needed("axes")
    if axes.array is not None:
        return expanded(x, *axes.array.ravel().tolist())
    (count,) = op.extents(axes, "list of axes")
    is_old = by_axis(axes * 0, axes, op.builder.constant(np.broadcast_to(1, x.rank + count)))
    choices = joined([op.builder.constant([1]), shape(x)], 0)
    return reshaped_by(x, choices.apply("GATHER", is_old.apply("CUMSUM") * is_old))


def _transpose(op: Operator) -> Value:
    return transposed(op.input(), op["perm"] or range(op.input().rank)[::-1])


def _expand(op: Operator) -> Value:
    """Unlike BROADCAST_TO, it lets a 1 in the shape stand for any extent."""
    x, target = op.inputs
    items = listed(target)
    if items is not None and x.known_dims is not None:
        dims = extents.broadcast(x.dims, tuple(extents.unknown() if item is None else item for item in items))
        if dims == (1,) * (len(dims) - x.rank) + x.dims:
            return with_rank(x, len(dims))
        op.builder.offer_extents(x)
        if all(map(op.builder.can_read, dims)):
            return x.apply("BROADCAST_TO", shape=op.builder.vector(dims))
        wanted = shape(x).apply("BROADCAST_ARGS", target)
        return op.builder.apply_many(
            "BROADCAST_TO", [x], [x.type.with_shape(extents.shape_of(dims))], shape=wanted
        )[0]
    return x.apply("BROADCAST_TO", shape=shape(x).apply("BROADCAST_ARGS", target))


def _clamped_starts(x: Value, starts: Value, steps: Value, axes: Value) -> Value:
    """Going backwards from before the first element, ONNX takes that element, where Python takes none."""
    forwards = steps.array is not None and steps.array.min(initial=1) > 0
    if forwards or (starts.array is not None and starts.array.min(initial=0) >= -1):
        return starts
    dims = shape(x).apply("GATHER", cast(axes, Kind.INT64).apply("FLOOR_MOD", x.rank))
    return cast(starts, Kind.INT64).apply("MAXIMUM", -dims)


def _slice(op: Operator) -> Value:
    x, starts, ends = op.input(), op.needed("starts"), op.needed("ends")
    (count,) = starts.dims
    require(not isinstance(count, int) or count <= x.rank, f"it has {count} starts for rank {x.rank}")
    steps = op.argument("steps") or filled(shape(starts), op.builder.constant(1))
    axes = op.argument("axes") or positions(extent(starts, 0))
    starts = _clamped_starts(x, starts, steps, axes)
    if all(each.array is not None for each in (starts, ends, steps, axes)):
        named, *bounds = (op.known(each, "bounds") for each in (axes, starts, ends, steps))
        return sliced(x, {axis: slice(*each) for axis, *each in zip(named, *bounds, strict=True)})
    begin, end, strides = (
        by_axis(given, axes, op.builder.constant([rest] * x.rank))
        for given, rest in ((starts, 0), (ends, END), (steps, 1))
    )
    return x.apply("STRIDED_SLICE", begin=begin, end=end, strides=strides)


def _split(op: Operator) -> list[Value]:
    x, axis, sizes, count = op.input(), op["axis"], op.argument("split"), len(op.node.output)
    require(op["num_outputs"] in (None, count), f"num_outputs must be {count}, the number of its outputs")
    types = [x.type.with_shape(None)] * count
    if not sizes and op["num_outputs"] and not (x.known_dims and extents.exact_quotient(x.dims[axis], count)):
        usual = expanded((extent(x, axis) + (count - 1)) / count, 0)
        sizes = joined([*[usual] * (count - 1), op.builder.constant([-1])], 0)
    equal = sizes and sizes.array is not None and sizes.array.shape == (count,) and len(set(sizes.array)) == 1
    if not sizes or (equal and x.known_dims and x.dims[axis] == sum(op.known(sizes, "split"))):
        return op.builder.apply_many("SPLIT", [x], types, axis=axis, num_splits=count)
    return op.builder.apply_many("SPLIT_V", [x], types, axis=axis, size_splits=sizes)


def _is_crd(op: Operator) -> bool:
    """Whether a block's pixels are the fast part of the channel number. NNAPI has them the slow part."""
    require(op["blocksize"] > 0, f"blocksize must be positive, not {op['blocksize']}")
    return op["mode"] is not None and op.choice("mode", "DCR", "CRD") == "CRD"


def _depth_to_space(op: Operator) -> Value:
    image, size = transposed(op.input(), (0, 2, 3, 1)), op["blocksize"]
    if _is_crd(op):
        (channels,) = op.extents(image, "number of channels", slice(3, 4))
        image = image.apply("CHANNEL_SHUFFLE", num_groups=channels // size**2)
    return transposed(image.apply("DEPTH_TO_SPACE", block_size=size), (0, 3, 1, 2))


def _space_to_depth(op: Operator) -> Value:
    reordered, size = _is_crd(op), op["blocksize"]
    image = transposed(op.input(), (0, 2, 3, 1)).apply("SPACE_TO_DEPTH", block_size=size)
    return transposed(
        image.apply("CHANNEL_SHUFFLE", num_groups=size**2) if reordered else image, (0, 3, 1, 2)
    )


def _reverse_sequence(op: Operator) -> Value:
    return op.input().apply(
        "REVERSE_SEQUENCE", op.input(1), seq_dim=op["time_axis"], batch_dim=op["batch_axis"]
    )


CONVERTERS: dict[str, Converter] = {
    "Reshape": lambda op: reshaped_by(op.input(), op.needed("shape"), copy_zeros=not op["allowzero"]),
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": lambda op: op.input().apply("TILE", multiples=op.needed("repeats")),
    "Concat": lambda op: joined(op.inputs, op["axis"]),
    "Slice": _slice,
    "Split": _split,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "ReverseSequence": _reverse_sequence,
}
