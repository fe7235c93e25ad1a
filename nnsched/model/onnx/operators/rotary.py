"""The RotaryEmbedding operator."""

from nnsched.core.errors import BadDataError, require
from nnsched.model.onnx.operator import Converter, Operator
from nnsched.model.optimize.movement import expanded, reshaped, sliced
from nnsched.model.optimize.rotary import for_each_channel, rotated
from nnsched.model.optimize.values import Value


def split_heads(op: Operator, x: Value, heads: int | None) -> Value:
    """From [batch, length, heads * depth] to [batch, length, heads, depth]."""
    require(x.rank == 3, f"it needs [batch, length, channels], not {x.type}")
    (width,) = op.extents(x, "number of channels", slice(2, 3))
    if not heads or heads < 0 or width % heads:
        raise BadDataError(f"{width} channels do not divide into {heads} heads")
    return reshaped(x, (*x.dims[:2], heads, width // heads))


def rotated_heads(op: Operator, x: Value, heads: int | None, cos: Value, sin: Value) -> Value:
    """The tables are [batch, length, pairs], and `x` has its heads second or else side by side."""
    require(cos.rank == sin.rank == 3, f"it needs angles for each batch and position, not {cos.type}")
    interleaved, axis = bool(op["interleaved"]), 1 if x.rank == 4 else 2
    cos, sin = (expanded(for_each_channel(each, interleaved), axis) for each in (cos, sin))
    if x.rank == 4:
        return rotated(x, cos, sin, interleaved)
    return reshaped(rotated(split_heads(op, x, heads), cos, sin, interleaved), x.dims)


def _rotary(op: Operator) -> Value | None:
    x, cos, sin, places = op.input(), op.input(1), op.input(2), op.optional(3)
    if not all(isinstance(each.dims[-1], int) for each in (x, cos, sin)):
        return None
    heads, width = op["num_heads"], op["rotary_embedding_dim"]
    width = width or op.extents(x if x.rank == 4 else split_heads(op, x, heads), "depth", slice(3, 4))[0]
    cos, sin = (sliced(each, {-1: slice(width // 2)}) for each in (cos, sin))
    require(cos.dims[-1] == sin.dims[-1] == width / 2, f"{width} channels need tables of half as many")
    if places:
        cos, sin = cos.apply("GATHER", places), sin.apply("GATHER", places)
    return rotated_heads(op, x, heads, cos, sin)


CONVERTERS: dict[str, Converter] = {"RotaryEmbedding": _rotary}
