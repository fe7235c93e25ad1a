"""Pad, in all its modes. A negative amount cuts."""

from nnsched.core.errors import require
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.onnx.operators.movement import END, by_axis
from nnsched.model.optimize.extents import Dim
from nnsched.model.optimize.movement import expanded, extent, joined, padded, picked, reshaped_by, sliced
from nnsched.model.optimize.values import Value
from nnsched.ops.families.padding import Mirror


def _pad(op: Operator) -> Value:
    mode, axes = op.choice("mode", "constant", "reflect", "edge", "wrap"), op.argument("axes")
    x, pads = op.input(), op.needed("pads")
    fits = axes or not pads.type.is_static or pads.dims == (2 * x.rank,)
    require(fits, f"pads must have two amounts for each of {x.rank} axes")
    sides = [picked(reshaped_by(pads, (2, -1 if axes else x.rank)), 0, at) for at in range(2)]
    if axes:
        sides = [by_axis(side, axes, op.builder.constant([0] * x.rank)) for side in sides]
    margins = joined([expanded(side.apply("MAXIMUM", 0), 1) for side in sides], 1)
    pairs = None if margins.array is None else margins.array.tolist()
    if mode == "constant":
        number = op.argument("constant_value") or op.argument("value", x.kind) or x.like(0)
        if pairs is not None and number.number == 0:
            x = padded(x, dict(enumerate(pairs)))
        else:
            x = x.apply("PAD_V2", paddings=margins, pad_value=number)
        return _cut(x, *sides)  # Last, since it may reach into the other side's padding.
    x = _cut(x, *sides)
    if mode == "reflect" and pairs and all(map(_mirrors_once, pairs, x.dims)):
        return x.apply("MIRROR_PAD", paddings=margins, mode=Mirror.REFLECT)
    for axis in range(x.rank):
        before, after = (picked(picked(margins, 0, axis), 0, at) for at in range(2))
        x = x if before.number == after.number == 0 else _continued(x, axis, before, after, mode)
    return x


def _mirrors_once(pair: list[int], dim: Dim) -> bool:
    return not isinstance(dim, int) or max(pair) < dim


def _cut(x: Value, before: Value, after: Value) -> Value:
    begin, end = (-before).apply("MAXIMUM", 0), after.test("LESS", 0).select(after, END)
    if begin.array is None or end.array is None:
        return x.apply("STRIDED_SLICE", begin=begin, end=end)
    return sliced(x, dict(enumerate(map(slice, begin.array.tolist(), end.array.tolist()))))


def _continued(x: Value, axis: int, before: Value, after: Value, mode: str) -> Value:
    """Pads one axis with its own elements."""
    count = extent(x, axis)
    places, last = positions(count + before + after) - before, count - 1
    if mode == "edge":
        places = places.apply("MAXIMUM", 0).apply("MINIMUM", last)
    elif mode == "wrap":
        places = places.apply("FLOOR_MOD", count)
    else:
        places = last - (places.apply("FLOOR_MOD", last * 2) - last).apply("ABS")
    return x.apply("GATHER", places, axis=axis)


CONVERTERS: dict[str, Converter] = {"Pad": _pad}
