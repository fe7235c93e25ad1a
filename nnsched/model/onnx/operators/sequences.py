"""Operators that make, change and read sequences of tensors."""

from collections.abc import Sequence
from dataclasses import replace

from nnsched.core.errors import require
from nnsched.graph.types import Kind, Shape
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.onnx.sequences import Layout, Listed, Packed, TensorSequence, all_packed, as_tensor, packed
from nnsched.model.onnx.tensors import kind_of
from nnsched.model.optimize.movement import (
    cast,
    expanded,
    extent,
    joined,
    moved_axis,
    picked,
    reshaped,
    reshaped_by,
    shape,
    sliced,
)
from nnsched.model.optimize.values import Value
from nnsched.ops.families.elements import Combine
from nnsched.ops.numeric import normalized_axis

_MAX_LISTED = 1024
"""A tensor that splits into more pieces is packed, so that its extent cannot swell the graph."""


def _position(op: Operator, at: int) -> Value | None:
    given = op.optional(at)
    return given and reshaped(cast(given, Kind.INT64), ())


def _index(sequence: Listed, position: Value, spare: int = 0) -> int:
    """`spare` allows for the position after the last."""
    index, count = int(position.number or 0), len(sequence.items)
    require(-count <= index < count + spare, f"position {index} is out of range for {count} tensors")
    return index + count if index < 0 else index


def _length(op: Operator) -> Value:
    sequence = op.sequence()
    if isinstance(sequence, Listed):
        return op.builder.constant(len(sequence.items))
    return extent(sequence.table, 0)


def _run(vector: Value, start: Value, stop: Value) -> Value:
    return vector.apply("STRIDED_SLICE", begin=expanded(start, 0), end=expanded(stop, 0))


def _span(sequence: Packed, position: Value, count: int) -> tuple[Value, Value]:
    """Where so many tensors start and stop: as rows of the table, and among the elements."""
    sizes = picked(sequence.table, 1, 0)
    first = position.test("LESS", 0).select(position + extent(sizes, 0), position)
    rows = first + first.like([0, count])
    return rows, joined([sizes.like([0]), sizes.apply("CUMSUM")], 0).apply("GATHER", rows)


def _shaped(elements: Value, extents: Value, known: Shape) -> Value:
    return elements.builder.apply_many(
        "RESHAPE", [elements], [elements.type.with_shape(known)], shape=extents
    )[0]


def _at(op: Operator) -> Value:
    sequence, position = op.sequence(), reshaped(cast(op.input(1), Kind.INT64), ())
    if isinstance(sequence, Listed) and position.number is not None:
        return sequence.items[_index(sequence, position)]
    sequence = packed(sequence, op.builder)
    rows, bounds = _span(sequence, position, 1)
    extents = sliced(sequence.table.apply("GATHER", picked(rows, 0, 0)), {0: slice(1, None)})
    stored = _shaped(
        _run(sequence.elements, picked(bounds, 0, 0), picked(bounds, 0, 1)), extents, sequence.shape
    )
    return moved_axis(stored, 0, sequence.layout.axis) if sequence.layout.axis else stored


def _spliced(op: Operator, position: Value | None, count: int, new: Sequence[Value]) -> TensorSequence:
    """With the new tensors in place of so many at the position, which by default is the end."""
    sequence = op.sequence()
    require(all(each.kind is sequence.kind for each in new), f"the sequence holds {sequence.kind}")
    if isinstance(sequence, Listed) and (not position or position.number is not None):
        at = _index(sequence, position, 1 - count) if position else len(sequence.items)
        return replace(sequence, items=(*sequence.items[:at], *new, *sequence.items[at + count :]))
    old, added = all_packed([sequence, Listed(sequence.kind, tuple(new))], [op.builder] * 2)
    pairs = (old.elements, added.elements), (old.extents, added.extents)
    if not position:
        elements, extents = (joined(pair, 0) for pair in pairs)
        return Packed(elements, extents, old.layout)
    rows, bounds = _span(old, position, count)
    elements, extents = (
        joined(
            [
                _run(whole, cut.like(0), picked(cut, 0, 0)),
                part,
                _run(whole, picked(cut, 0, 1), extent(whole, 0)),
            ],
            0,
        )
        for (whole, part), cut in zip(pairs, (bounds, rows * (1 + len(old.shape))), strict=True)
    )
    return Packed(elements, extents, old.layout)


def _split(op: Operator) -> TensorSequence:
    """The specification ignores `keepdims` beside a `split`, but PyTorch's unbind needs it with one of 1."""
    x, given = op.input(), op.optional(1)
    lengths = cast(given, Kind.INT64) if given else op.builder.constant(1)
    axis = normalized_axis(op["axis"], x.rank)
    keeps_axis = op["keepdims"] or (lengths.rank, lengths.number) != (0, 1)
    if lengths.rank == 0:
        require(lengths.number is None or lengths.number > 0, f"split must be positive, not {lengths.number}")
        rest = extent(x, axis) - positions((extent(x, axis) + lengths - 1) / lengths) * lengths
        lengths = rest.apply("MINIMUM", lengths)
    (count,) = lengths.dims
    if not isinstance(count, int) or not 0 < count <= _MAX_LISTED:
        return _packed_pieces(moved_axis(x, axis, 0), lengths, axis if keeps_axis else None)
    if not keeps_axis:
        return Listed(x.kind, tuple(picked(x, axis, at) for at in range(count)))
    pieces = op.builder.apply_many("SPLIT_V", [x], [x.kind] * count, axis=axis, size_splits=lengths)
    return Listed(x.kind, tuple(pieces))


def _packed_pieces(stored: Value, lengths: Value, axis: int | None) -> Packed:
    """Cuts along the first axis. The pieces have that at `axis`, if they keep it."""
    rest, known = sliced(shape(stored), {0: slice(1, None)}), (stored.type.shape or ())[1:]
    per_row = [rest.reduced("REDUCE_PROD", [0], keep=True), *([] if axis is None else [rest.like([1])])]
    scaled, fixed = joined([*per_row, rest * 0], 0), joined([rest.like([0] * len(per_row)), rest], 0)
    layout = Layout(known) if axis is None else Layout((None, *known), axis)
    return Packed(
        reshaped_by(stored, (-1,)), reshaped_by(expanded(lengths, 1) * scaled + fixed, (-1,)), layout
    )


def _concatenated(op: Operator) -> Value:
    sequence, axis, is_new = op.sequence(), op["axis"], op["new_axis"]
    if isinstance(sequence, Listed):
        require(sequence.items, "the sequence is empty")
        return joined([expanded(each, axis) if is_new else each for each in sequence.items], axis)
    table, known, front = sequence.table, sequence.shape, sequence.layout.axis
    first = sliced(picked(table, 0, 0), {0: slice(1, None)})
    if is_new:
        stack = _shaped(sequence.elements, joined([expanded(extent(table, 0), 0), first], 0), (None, *known))
        return moved_axis(moved_axis(stack, 1, front + 1) if front else stack, 0, axis)
    axis = normalized_axis(axis, len(known))
    axis = 0 if axis == front else axis + (axis < front)
    lengths = picked(table, 1, 1 + axis)
    before, after = (sliced(first, {0: half}) for half in (slice(axis), slice(axis + 1, None)))
    extents = joined([before, lengths.reduced("REDUCE_SUM", [0], keep=True), after], 0)
    elements = _interleaved(sequence.elements, before, lengths, after) if axis else sequence.elements
    return moved_axis(_shaped(elements, extents, (*known[:axis], None, *known[axis + 1 :])), 0, front)


def _interleaved(elements: Value, before: Value, lengths: Value, after: Value) -> Value:
    """Joins tensors whose shapes are `before`, one of the lengths, and `after`, along that middle axis."""
    outer, inner = (each.reduced("REDUCE_PROD", [0]) for each in (before, after))
    ends, total = lengths.apply("CUMSUM"), lengths.reduced("REDUCE_SUM", [0])
    zeros = filled(expanded(total + 1, 0), total.like(0))
    marks = zeros.apply("SCATTER_ELEMENTS", ends, ends * 0 + 1, combine=int(Combine.ADD))
    owners = sliced(marks.apply("CUMSUM"), {0: slice(-1)})
    start, length = (each.apply("GATHER", owners) for each in (ends - lengths, lengths))
    rows = start * (outer - 1) + positions(total) + expanded(positions(outer), 1) * length
    table = reshaped_by(elements, joined([expanded(each, 0) for each in (outer * total, inner)], 0))
    return table.apply("GATHER", rows)


def _mapped(op: Operator) -> list[Listed]:
    """The body is inlined once for each tensor."""
    given = [op.scope.item(name) for name in op.node.input]
    counts = {
        len(each.items) if isinstance(each, Listed) else 0 for each in given if not isinstance(each, Value)
    }
    support(0 not in counts, "SequenceMap over an empty or run-time sequence")
    require(len(counts) == 1, "it needs sequences of one length")
    rounds = []
    for at in range(counts.pop()):
        scope = op.scope.inlined()
        results = scope.call(
            op["body"], [each.items[at] if isinstance(each, Listed) else each for each in given]
        )
        rounds.append(list(map(as_tensor, results)))
    return [Listed(column[0].kind, column) for column in zip(*rounds, strict=True)]


def _constructed(op: Operator) -> Listed:
    require(len({each.kind for each in op.inputs}) == 1, "its tensors must have one type")
    return Listed(op.input().kind, tuple(op.inputs))


CONVERTERS: dict[str, Converter] = {
    "SequenceEmpty": lambda op: Listed(kind_of(op["dtype"]) if op["dtype"] else Kind.FLOAT32, ()),
    "SequenceConstruct": _constructed,
    "SequenceInsert": lambda op: _spliced(op, _position(op, 2), 0, [op.input(1)]),
    "SequenceErase": lambda op: _spliced(op, _position(op, 1) or op.builder.constant(-1), 1, []),
    "SequenceAt": _at,
    "SequenceLength": _length,
    "SequenceMap": _mapped,
    "SplitToSequence": _split,
    "ConcatFromSequence": _concatenated,
}
