"""The operations of a transformer's blocks: layer normalisation and attention."""

import math
from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import F16, F32, broadcast, uniform_types, without_float16
from nnsched.ops.signature import Attr, Call, Param, Signature, Trait


def normalized_rows(call: Call) -> tuple[int, int]:
    """The input of LAYER_NORMALIZATION as [rows, length]. A row is the last axes, those of the scale."""
    shape, scale, bias = call.shape(), call.shape(1), call.inputs[2]
    fits = bool(scale) and shape[-len(scale) :] == scale
    require(fits, f"a scale of {list(scale)} is not the last axes of {list(shape)}")
    require(bias is None or bias.shape == scale, f"the bias must have the scale's shape, but is {bias}")
    return math.prod(shape[: -len(scale)]), math.prod(scale)


def _layer_shapes(call: Call) -> list[Extents]:
    normalized_rows(call)
    return [call.shape()]


def _layer(call: Call, values: Array, scale: Array, bias: Array | None) -> Array:
    if not values.size:
        return values
    rows = values.reshape(normalized_rows(call)).astype(np.float64)
    centred = rows - rows.mean(1, keepdims=True)
    unit = centred / np.sqrt(np.square(centred).mean(1, keepdims=True) + call["epsilon"])
    return np.asarray(unit.reshape(values.shape) * scale + (0 if bias is None else bias))


@dataclass(frozen=True, slots=True)
class Attention:
    """The query is [batch, queries, heads * depth], the key [batch, keys, heads * depth].

    The value is [batch, keys, heads * value_depth], and the output [batch, queries, heads * value_depth].
    """

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int

    @property
    def scores_shape(self) -> Extents:
        """What the mask broadcasts to."""
        return self.batch, self.heads, self.queries, self.keys


def attention_geometry(call: Call) -> Attention:
    query, key, value = map(call.shape, range(3))
    heads, mask = call["heads"], call.inputs[3]
    fits = query[::2] == key[::2] and key[:2] == value[:2]
    require(fits, f"the query {list(query)}, key {list(key)} and value {list(value)} do not fit together")
    even = heads > 0 and all(width > 0 and width % heads == 0 for width in (query[2], value[2]))
    require(even, f"widths of {query[2]} and {value[2]} do not divide into {heads} heads")
    shape = Attention(query[0], heads, query[1], key[1], query[2] // heads, value[2] // heads)
    fits = mask is None or broadcast(mask.extents, shape.scores_shape) == shape.scores_shape
    require(fits, f"the mask {mask} does not broadcast to {list(shape.scores_shape)}")
    return shape


def _attention_shapes(call: Call) -> list[Extents]:
    shape = attention_geometry(call)
    return [(shape.batch, shape.queries, shape.heads * shape.value_depth)]


def _attend(call: Call, query: Array, key: Array, value: Array, mask: Array | None) -> Array:
    """With `causal`, query i sees keys 0 to i. A query whose scores are all minus infinity gives zeros."""
    shape = attention_geometry(call)

    def by_head(rows: Array) -> Array:
        split = rows.reshape(*rows.shape[:2], shape.heads, rows.shape[2] // shape.heads)
        return without_float16(split.swapaxes(1, 2))

    scores = by_head(query) @ by_head(key).mT * float(call["scale"])
    if mask is not None:
        scores += mask
    if call["causal"]:
        scores = np.where(np.tri(shape.queries, shape.keys, dtype=bool), scores, -np.inf)
    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    odds = np.exp(scores - np.where(highest == -np.inf, 0, highest))
    weights = odds / np.maximum(odds.sum(-1, keepdims=True), 1)  # The highest score alone gives 1.
    return np.asarray(weights @ by_head(value)).swapaxes(1, 2).reshape(call.output.extents)


def _attention_work(call: Call) -> int:
    shape = attention_geometry(call)
    return math.prod(shape.scores_shape) * (shape.depth + shape.value_depth)


SIGNATURES = (
    Signature(
        name="LAYER_NORMALIZATION",
        traits=Trait.NORMALIZATION,
        inputs="input scale bias?",
        attrs={"epsilon": Attr(Param.FLOAT, 1e-5)},
        types=uniform_types({}, F32, F16),
        shapes=_layer_shapes,
        reference=_layer,
    ),
    Signature(
        name="ATTENTION",
        inputs="query key value mask?",
        ranks={"query": 3, "key": 3, "value": 3},
        attrs={"heads": Attr(Param.INT), "scale": Attr(Param.FLOAT), "causal": Attr(Param.BOOL, False)},
        types=uniform_types({}, F32, F16),
        shapes=_attention_shapes,
        reference=_attend,
        work=_attention_work,
    ),
)
