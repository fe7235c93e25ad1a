"""Products of matrices."""

import numpy as np

from nnsched.core.errors import require
from nnsched.model.onnx.blockwise import times_matrix
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.onnx.quantized import layer_weights, stored_weights
from nnsched.model.optimize import extents
from nnsched.model.optimize.movement import expanded, extent, moved_axis, reshaped, squeezed, transposed
from nnsched.model.optimize.values import Value

_Term = tuple[Value, list[str]]
"""An operand of Einsum, and the label of each axis."""


def product(x: Value, y: Value) -> Value:
    """As numpy's matmul."""
    if result := times_matrix(x, y):
        return result
    if _are_weights(y):
        return _dense(x, layer_weights(y, (1, 0), 0), None)
    if x.rank == 1:
        return squeezed(product(expanded(x, 0), y), -1 if y.rank == 1 else -2)
    if y.rank == 1:
        return squeezed(product(x, expanded(y, 1)), -1)
    return x.apply("BATCH_MATMUL", y)


def _are_weights(y: Value) -> bool:
    return bool(y.kind.is_float and stored_weights(y) and y.rank == 2 and y.type.size)


def _dense(x: Value, weights: Value, bias: Value | None) -> Value:
    """NNAPI needs a bias."""
    zeros = np.zeros(weights.type.extents[0])
    return x.apply("FULLY_CONNECTED", weights, bias or zeros, keep_dims=True)


def _gemm(op: Operator) -> Value:
    addend = op.optional(2)
    is_layer = not addend or (op["beta"] == 1 and addend.type.rank == 1 and _are_weights(op.input(1)))
    if op["alpha"] != 1 or not is_layer:
        op.widen()
    x, y, addend, alpha, beta = op.input(0), op.input(1), op.optional(2), op["alpha"], op["beta"]
    require(y.type.rank in (2, None), f"the second factor must have rank 2, but is {y.type}")
    support(x.kind.is_float or alpha % 1 == beta % 1 == 0, "Gemm of integers with a fractional alpha or beta")
    x = moved_axis(x, -1, -2) if op["transA"] and x.rank > 1 else x
    addend = addend and (addend if beta == 1 else addend * beta if beta else None)
    if not _are_weights(y):
        result = product(x, transposed(y, (1, 0)) if op["transB"] else y)
    else:
        weights = layer_weights(y, (0, 1) if op["transB"] else (1, 0), 0)
        if addend and alpha == 1 and addend.known_dims == weights.dims[:1]:
            return _dense(x, weights, addend)
        result = _dense(x, weights, None)
    result = result if alpha == 1 else result * alpha
    return result + addend if addend else result


def _einsum(op: Operator) -> Value:
    left, arrow, right = op["equation"].replace(" ", "").partition("->")
    lone = {label for label in left if label.isalpha() and left.count(label) == 1}
    if len(op.node.input) > 2 or (arrow and lone - set(right)):  # It takes more than one sum.
        op.widen()
    terms = [_labelled(value, text) for value, text in zip(op.inputs, left.split(","), strict=True)]
    labels = [label for _, own in terms for label in own]
    dots = sorted({label for label in labels if label.isdigit()}, reverse=True)
    once = sorted(label for label in labels if labels.count(label) == 1 and not label.isdigit())
    before, ellipsis, after = right.partition("...")
    wanted = [*before, *(dots if ellipsis else ()), *after] if arrow else [*dots, *once]
    term, *rest = map(_without_repeats, terms)
    while rest:
        other = rest.pop(0)
        term = _contracted(term, other, {*wanted, *(label for _, own in rest for label in own)})
    value, own = _summed(term, set(wanted))
    return transposed(value, [own.index(label) for label in wanted])


def _labelled(value: Value, text: str) -> _Term:
    """The axes under an ellipsis are numbered from the last."""
    before, ellipsis, after = text.partition("...")
    spare = value.rank - len(before + after)
    valid = (before + after + "x").isalpha() and (spare >= 0 if ellipsis else spare == 0)
    require(valid, f"{text!r} does not label the axes of {value.type}")
    return value, [*before, *map(str, reversed(range(spare))), *after]


def _without_repeats(term: _Term) -> _Term:
    """Takes the diagonal of axes with one label."""
    value, labels = term
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            rows, columns = (
                expanded(positions(extent(value, at)), *range(1, value.rank - at)) for at in (first, axis)
            )
            value = rows.test("EQUAL", columns).select(value, 0).apply("REDUCE_SUM", axes=(axis,))
            labels = labels[:axis] + labels[axis + 1 :]
    return value, labels


def _summed(term: _Term, kept: set[str]) -> _Term:
    value, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    value = value.apply("REDUCE_SUM", axes=axes, to_scalar=True) if axes else value
    return value, [label for label in labels if label in kept]


def _contracted(first: _Term, second: _Term, needed: set[str]) -> _Term:
    """The last label that only one side has makes its rows or columns. Any others are broadcast."""
    (x, left), (y, right) = _summed(first, {*needed, *second[1]}), _summed(second, {*needed, *first[1]})
    inner = [label for label in left if label not in needed]
    rows, columns = (
        [each for each in left if each not in right][-1:],
        [each for each in right if each not in left][-1:],
    )
    batch = [label for label in dict.fromkeys(left + right) if label not in (*inner, *rows, *columns)]

    def matrices(value: Value, labels: list[str], outer: list[str]) -> Value:
        order = [*batch, *(outer or [""]), *inner]
        value = transposed(value, [labels.index(label) for label in order if label in labels])
        value = expanded(value, *(axis for axis, label in enumerate(order) if label not in labels))
        return reshaped(value, (*value.dims[: len(batch) + 1], extents.product(value.dims[len(batch) + 1 :])))

    result = matrices(x, left, rows).apply("BATCH_MATMUL", matrices(y, right, columns), adj_y=True)
    idle = [axis for axis, labels in ((-2, rows), (-1, columns)) if not labels]
    return squeezed(result, *idle) if idle else result, [*batch, *rows, *columns]


CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda op: product(*op.inputs),
    "Gemm": _gemm,
    "Det": lambda op: op.input().apply("DETERMINANT"),
    "Einsum": _einsum,
}
