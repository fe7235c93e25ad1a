"""ONNX Runtime's RotaryEmbedding, which came before the standard one."""

from nnsched.model.onnx.microsoft.schema import Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.generation import positions
from nnsched.model.onnx.operators.rotary import rotated_heads
from nnsched.model.optimize.movement import extent, reshaped, sliced
from nnsched.model.optimize.values import Value


def _rotary(op: Operator) -> Value:
    """A single position is that of the first token of every sequence."""
    x, places, heads = op.input(), op.input(1), op["num_heads"]
    if places.rank < 2:
        places = reshaped(places, (1, 1)) + positions(extent(x, -2))
    tables = [op.input(at) for at in (2, 3)]
    if width := op["rotary_embedding_dim"]:
        tables = [sliced(each, {1: slice(width // 2)}) for each in tables]
    elif x.rank == 3 and not heads:
        (channels,), (pairs,) = (op.extents(each, "last axis", slice(-1, None)) for each in (x, tables[0]))
        heads = pairs and channels // (2 * pairs)
    cos, sin = (each.apply("GATHER", places) for each in tables)
    return rotated_heads(op, x, heads, cos, sin)


DEFINITIONS = (
    Definition(
        "RotaryEmbedding",
        _rotary,
        "input position_ids:M cos_cache sin_cache",
        "output",
        {"interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0, "scale": 1.0},
    ),
)
