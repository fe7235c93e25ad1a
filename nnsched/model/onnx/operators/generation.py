"""Constants, shapes, and tensors made from a few numbers."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from nnsched.core.errors import BadDataError
from nnsched.graph.types import Kind
from nnsched.model.onnx.errors import support
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.onnx.tensors import kind_of
from nnsched.model.optimize.movement import cast, expanded, extent, reshaped, shape, sliced
from nnsched.model.optimize.values import Value
from nnsched.ops.numeric import normalized_axis

_LITERALS = {
    "value_int": Kind.INT64,
    "value_ints": Kind.INT64,
    "value_float": Kind.FLOAT32,
    "value_floats": Kind.FLOAT32,
}


def positions(count: Value) -> Value:
    """0, 1, 2 and so on."""
    return count.builder.apply("RANGE", to=Kind.INT64, limit=count)


def filled(dims: Value, number: Value) -> Value:
    return number.apply("FILL", shape=dims)


def _constant(op: Operator) -> Sequence[Value | TensorProto]:
    if op["value"] is not None:
        return [op["value"]]
    for name, kind in _LITERALS.items():
        if op[name] is not None:
            return [op.builder.constant(op[name], kind)]
    op.check_all_read()
    raise BadDataError("it has no value")


def _constant_of_shape(op: Operator) -> Value:
    stored = op["value"]
    if stored is None:
        return filled(op.input(), op.builder.constant(0, Kind.FLOAT32))
    number = op.scope.conversion.weights.contents(stored).reshape(())
    return filled(op.input(), op.builder.constant(number, kind_of(stored.data_type)))


def _shape(op: Operator) -> Value:
    return sliced(shape(op.input()), {0: slice(op["start"], op["end"])})


def _range(op: Operator) -> Value:
    """ONNX gives an empty range where the steps lead away from the limit."""
    start, limit, delta = (reshaped(each, ()) for each in op.inputs)
    kind = start.kind if start.kind in (Kind.INT32, Kind.INT64, Kind.FLOAT64) else Kind.FLOAT32
    if start.items != (0,) or delta.items != (1,) or limit.array is not None or not any(limit.items or ()):
        limit = delta.test("GREATER", 0).select(limit.apply("MAXIMUM", start), limit.apply("MINIMUM", start))
    bounds = {"start": cast(start, kind), "limit": cast(limit, kind), "delta": cast(delta, kind)}
    return cast(op.builder.apply("RANGE", to=kind, **bounds), start.kind)


def _diagonals(matrices: Value) -> Value:
    """For each element of a matrix, its column less its row."""
    return positions(extent(matrices, -1)) - expanded(positions(extent(matrices, -2)), 1)


def _eye_like(op: Operator) -> Value:
    x = op.input()
    return cast(_diagonals(x).test("EQUAL", op["k"]), kind_of(op["dtype"]) if op["dtype"] else x.kind)


def _trilu(op: Operator) -> Value:
    kept = _diagonals(op.input()).test("GREATER_EQUAL" if op["upper"] else "LESS_EQUAL", op.optional(1) or 0)
    return kept.select(op.input(), 0)


def _one_hot(op: Operator) -> Value:
    indices, depth = cast(op.input(), Kind.INT64), reshaped(cast(op.input(1), Kind.INT64), ())
    axis = normalized_axis(op["axis"], indices.rank + 1)
    steps = expanded(positions(depth), *range(1, indices.rank + 1 - axis))
    indices = indices.test("LESS", 0).select(indices + depth, indices) if op.version >= 11 else indices
    off, on = (op.input(2).apply("GATHER", op.builder.constant(at)) for at in range(2))
    return expanded(indices, axis).test("EQUAL", steps).select(on, off)


def _random(op: Operator) -> Value:
    support(op["seed"] is None, f"{op.schema.name} with a seed")
    like, normal = op.optional(0), "Normal" in op.schema.name
    dims = shape(like) if like else op.builder.constant(np.array(op["shape"]))
    noise = op.builder.apply("RANDOM", to=Kind.FLOAT32, shape=dims, normal=normal)
    noise = noise * op["scale"] + op["mean"] if normal else noise * (op["high"] - op["low"]) + op["low"]
    return cast(noise, like.kind if like and not op["dtype"] else kind_of(op["dtype"]))


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Size": lambda op: shape(op.input()).reduced("REDUCE_PROD", [0]),
    "Range": _range,
    "EyeLike": _eye_like,
    "Trilu": _trilu,
    "OneHot": _one_hot,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), _random),
}
