"""Makes rotary embeddings, and recognises those that a file spells out."""

from typing import NamedTuple

from nnsched.model.optimize.extents import product
from nnsched.model.optimize.formulas import scaling
from nnsched.model.optimize.movement import (
    RESHAPES,
    expanded,
    inverse,
    joined,
    reshaped,
    transposed,
    with_rank,
)
from nnsched.model.optimize.shapes import inferred_dims
from nnsched.model.optimize.values import Node, Value


def for_each_channel(table: Value, interleaved: bool) -> Value:
    """From a table with an entry for each pair of channels."""
    if not interleaved:
        return joined([table, table], -1)
    return reshaped(joined([expanded(table, -1)] * 2, -1), (*table.dims[:-1], product((2, table.dims[-1]))))


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """It goes ahead of a transposition that leaves the rows whole, which attention may then undo."""
    node = x.made_by("TRANSPOSE")
    if not node or node["perm"][-1] != x.rank - 1 or max(cos.rank, sin.rank) > x.rank:
        return x.apply("ROTARY_EMBEDDING", cos, sin, interleaved=interleaved)
    cos, sin = (transposed(with_rank(each, x.rank), inverse(node["perm"])) for each in (cos, sin))
    return transposed(rotated(node.source, cos, sin, interleaved), node["perm"])


class _Pairs(NamedTuple):
    """The first and the second channel of each pair, and how they lie in a row."""

    first: Value
    second: Value
    interleaved: bool


def rotary_embedding(node: Node) -> Value | None:
    if node.kind not in ("ADD", "CONCATENATION", *RESHAPES) or node.attrs.get("activation"):
        return None
    if not node.types[0].kind.is_float or not 0 < (node.types[0].rank or 0) <= 4:
        return None
    return _by_whole_rows(node) if node.kind == "ADD" else _by_halves(node)


def _by_whole_rows(node: Node) -> Value | None:
    """`x * cos + join(-second, first) * sin`"""
    for straight, crossed in node.operands, node.operands[::-1]:
        for swapped, sin in _factors(crossed):
            pairs = _joined(swapped.node)
            second = _negated(pairs.first) if pairs else None
            x = _whole(_Pairs(pairs.second, second, pairs.interleaved)) if pairs and second else None
            cos = next((cos for own, cos in _factors(straight) if own is x), None)
            if pairs and x and cos and _suit(cos, sin, x):
                return rotated(x, cos, sin, pairs.interleaved)
    return None


def _by_halves(node: Node) -> Value | None:
    """`join(first * cos - second * sin, second * cos + first * sin)`"""
    pairs = _joined(node)
    difference, total = (pairs.first.made_by("SUB"), pairs.second.made_by("ADD")) if pairs else (None, None)
    if not (pairs and difference and total):
        return None
    for first, cos in _factors(difference.source):
        for second, sin in _factors(difference.operands[1]):
            terms = [_factors(each) for each in total.operands]
            matches = any((second, cos) in a and (first, sin) in b for a, b in (terms, terms[::-1]))
            x = _whole(_Pairs(first, second, pairs.interleaved)) if matches else None
            if x and _suit(cos, sin, first):
                cos, sin = (for_each_channel(each, pairs.interleaved) for each in (cos, sin))
                return rotated(x, cos, sin, pairs.interleaved)
    return None


def _suit(cos: Value, sin: Value, x: Value) -> bool:
    return all(each.known_dims and each.dims[-1] == x.dims[-1] for each in (cos, sin))


def _factors(value: Value) -> list[tuple[Value, Value]]:
    """In both orders."""
    node = value.made_by("MUL")
    return [(node.operands[0], node.operands[1]), (node.operands[1], node.operands[0])] if node else []


def _negated(value: Value) -> Value | None:
    if node := value.made_by("NEG"):
        return node.source
    scaled = scaling(value.node)
    return scaled[0] if scaled and scaled[1] == -1 else None


def _joined(node: Node | None) -> _Pairs | None:
    """The two values whose rows it puts end to end, or stacks and then flattens."""
    if node and node.kind in RESHAPES:
        stack, dims = _joined(node.source.made_by("CONCATENATION")), node.source.known_dims
        if not stack or not dims or inferred_dims(node) != [(*dims[:-2], product(dims[-2:]))]:
            return None
        first, second = (
            each.source if (each := part.made_by(*RESHAPES)) and each.source.known_dims == dims[:-1] else None
            for part in (stack.first, stack.second)
        )
        return _Pairs(first, second, True) if first and second and dims[-1] == 2 else None
    if not node or node.kind != "CONCATENATION" or len(node.operands) != 2 or not node.source.known_dims:
        return None
    return (
        _Pairs(node.source, node.operands[1], False) if node["axis"] in (-1, node.source.rank - 1) else None
    )


def _whole(pairs: _Pairs) -> Value | None:
    """The value whose rows they are cut from."""
    first, second = _cut(pairs.first), _cut(pairs.second)
    if not first or not second or first[0] is not second[0] or not (width := 2 * len(first[1])):
        return None
    halves = range(width // 2), range(width // 2, width)
    expected = (range(0, width, 2), range(1, width, 2)) if pairs.interleaved else halves
    return first[0] if (first[1], second[1]) == expected and first[0].dims[-1] == width else None


def _cut(value: Value) -> tuple[Value, range] | None:
    """The value of which this is some channels, and which ones."""
    node = value.made_by("STRIDED_SLICE", "SLICE", "SPLIT", "SPLIT_V")
    if not node or node.parameters or not node.source.known_dims or not value.known_dims:
        return None
    (*rows, depth), (*own_rows, count) = node.source.dims, value.dims
    if rows != own_rows or not isinstance(depth, int) or not isinstance(count, int):
        return None
    if node.kind == "SLICE":
        return node.source, range(node["begin"][-1], node["begin"][-1] + count)
    if node.kind != "STRIDED_SLICE":
        parts = value.builder.add(node)
        return (node.source, range(depth)[parts.index(value) * count :][:count]) if len(parts) == 2 else None
    *steps, step = node["strides"] or (1,) * value.rank
    others = any(node[name] for name in ("shrink_axis_mask", "ellipsis_mask", "new_axis_mask", "offset"))
    if others or steps != [1] * len(rows):
        return None
    start = None if node["begin_mask"] >> len(rows) & 1 else node["begin"][-1]
    return node.source, range(depth)[start::step][:count]
