"""The first step of an encoder: the sum of its embeddings, normalised."""

from collections.abc import Callable

from nnsched.graph.types import Kind
from nnsched.model.onnx.microsoft.schema import INT, Definition
from nnsched.model.onnx.operator import Operator
from nnsched.model.onnx.operators.generation import filled, positions
from nnsched.model.onnx.quantized import dequantized
from nnsched.model.optimize.movement import cast, extent, shape, sliced
from nnsched.model.optimize.values import Value


def _embedded(op: Operator, real: Callable[[Value, int], Value]) -> list[Value]:
    """`real` gives the numbers that some of an input stand for. The second result counts the mask's ones."""
    words, segments, mask = op.input(), op.optional(1), op.optional(7)
    places = op.argument("position_ids") or positions(extent(words, 1))
    lookups = {2: words, 3: places} | ({4: segments} if segments else {})
    first, *others = (real(op.input(at).apply("GATHER", indices), at) for at, indices in lookups.items())
    total = sum(others, first)
    result = total.apply(
        "LAYER_NORMALIZATION", *(real(op.input(at), at) for at in (5, 6)), epsilon=op["epsilon"]
    )
    if mask:
        return [result, cast(mask.test("EQUAL", 1), Kind.INT32).reduced("REDUCE_SUM", [1]), total]
    return [result, filled(sliced(shape(words), {0: slice(1)}), op.builder.constant(0, Kind.INT32)), total]


def _embedding(op: Operator) -> list[Value]:
    _ = op["mask_index_type"]  # It only tells whether anything reads the counts.
    return _embedded(op, lambda x, _: x)


def _quantized_embedding(op: Operator) -> list[Value]:
    return _embedded(op, lambda x, at: dequantized(x, op.input(at + 6), op.input(at + 11), -1))


_SHARED = "input_ids:I segment_ids:I? word_embedding position_embedding segment_embedding? gamma beta mask:I?"
_CODINGS = " ".join(
    f"{name}_{part}?"
    for part in ("scale:S", "zero_point")
    for name in ("word", "position", "segment", "gamma", "beta")
)
DEFINITIONS = (
    Definition(
        "EmbedLayerNormalization",
        _embedding,
        f"{_SHARED} position_ids:I?",
        "output mask_index:I? embedding_sum?",
        {"epsilon": 1e-12, "mask_index_type": INT},
    ),
    Definition(
        "QEmbedLayerNormalization",
        _quantized_embedding,
        f"{_SHARED} {_CODINGS}",
        "output:S mask_index:I?",
        {"epsilon": 1e-12},
    ),
)
