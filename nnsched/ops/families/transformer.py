"""The operations of a transformer's blocks: normalisations, rotary embedding and attention."""

import math
from dataclasses import dataclass

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.graph.sizes import less
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import F16, F32, F64, I32, broadcast, uniform_types, without_float16
from nnsched.ops.signature import Attr, Call, Param, Signature, Trait, Types

EXCLUDING = -1e20
"""A mask of this or less excludes its key. It would swamp any ordinary score, so it replaces the score."""


def normalized_rows(call: Call) -> tuple[int, int]:
    """The input of a normalisation as [rows, length]. A row is the last axes, those of the scale."""
    shape, scale, bias = call.shape(), call.shape(1), (*call.inputs, None)[2]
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


def _rms(call: Call, values: Array, scale: Array) -> Array:
    """The squares are summed in float32 at least, and may overflow there, as they do when spelt out."""
    if not values.size:
        return values
    rows = without_float16(values.reshape(normalized_rows(call)))
    unit = rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + call["epsilon"])
    return np.asarray(unit.reshape(values.shape) * scale)


def _rotary_shapes(call: Call) -> list[Extents]:
    shape, cos, sin = map(call.shape, range(3))
    fits = bool(shape and cos and sin) and cos[-1] == sin[-1] <= shape[-1] and cos[-1] % 2 == 0
    require(fits, f"tables of {list(cos)} and {list(sin)} do not cover pairs of channels of {list(shape)}")
    return [(*broadcast(shape[:-1], cos[:-1], sin[:-1]), shape[-1])]


def _rotary(call: Call, values: Array, cos: Array, sin: Array) -> Array:
    """Turns pairs of channels: (a, b) becomes (a cos - b sin, b cos + a sin).

    The tables have an entry for each channel that turns, and their other axes broadcast. Any further channels
    are kept. A pair is two neighbours if `interleaved`, and otherwise one channel from each half.
    """
    width = cos.shape[-1]
    halves = slice(width // 2), slice(width // 2, width)
    a, b = (slice(0, width, 2), slice(1, width, 2)) if call["interleaved"] else halves
    values = without_float16(values)
    result = np.broadcast_to(values, call.output.extents).copy()
    result[..., a] = values[..., a] * cos[..., a] - values[..., b] * sin[..., a]
    result[..., b] = values[..., b] * cos[..., b] + values[..., a] * sin[..., b]
    return result


@dataclass(frozen=True, slots=True)
class Attention:
    """The query, key and value are each [batch, length, heads * depth] or [batch, heads, length, depth].

    The key and value have `key_heads` heads, each of which serves that share of the query's, in order.
    Batches and the mask broadcast, as they would in the two products. The output is
    [batch, queries, heads * value_depth].

    The spans are [batch, queries, 2], or 1 on either of the first axes. A query sees the keys from its first
    number up to, but without, its second. They state causality after a cache, windows and padding.
    """

    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    depth: int
    value_depth: int

    @property
    def scores_shape(self) -> Extents:
        """What the mask broadcasts to."""
        return self.batch, self.heads, self.queries, self.keys


def _by_head(call: Call, position: int) -> Extents:
    """The shape of an input of ATTENTION with its heads second. A mask always has them so."""
    type_, name = call.inputs[position], ("query", "key", "value", "mask")[position]
    shape = type_.extents if type_ else ()
    if name == "mask":
        require(len(shape) <= 4, f"the mask {list(shape)} has more than 4 axes")
        return (1,) * (4 - len(shape)) + shape
    heads = call["heads"] if name == "query" or call["key_heads"] is None else call["key_heads"]
    require(len(shape) in (3, 4), f"the {name} must have 3 or 4 axes, but is {list(shape)}")
    even = heads > 0 and shape[-1] > 0 and (shape[2] % heads == 0 if len(shape) == 3 else shape[1] == heads)
    require(even, f"the {name} {list(shape)} does not divide into {heads} heads")
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)


def attention_geometry(call: Call) -> Attention:
    query, key, value, mask = (_by_head(call, at) for at in range(4))
    require(query[1] % key[1] == 0, f"{query[1]} heads cannot share {key[1]} key heads equally")
    batch, heads, queries, keys = broadcast(
        query[:3] + key[2:3], (key[0], 1, 1, 1), (value[0], 1, 1, 1), mask
    )
    if heads != query[1] or query[3] != key[3] or keys != value[2]:
        shapes = ", ".join(str(list(type_.extents)) for type_ in call.inputs if type_)
        raise BadDataError(f"inputs of {shapes} do not fit together in {query[1]} heads")
    if spans := call.inputs[4]:
        shape = spans.extents
        fits = (
            len(shape) == 3 and shape[2] == 2 and broadcast(shape[:2], (batch, queries)) == (batch, queries)
        )
        require(fits, f"the spans must broadcast to {[batch, queries, 2]}, but are {list(shape)}")
    require(call["softcap"] >= 0, f"softcap cannot be {call['softcap']}")
    return Attention(batch, query[1], key[1], queries, keys, query[3], value[3])


def attention_strides(call: Call, position: int) -> Extents:
    """The elements between an input's batches, heads, rows and columns, or 0 where it broadcasts."""
    _, heads, length, depth = shape = _by_head(call, position)
    merged = position < 3 and len(call.shape(position)) == 3
    steps = heads * length * depth, *((depth, heads * depth) if merged else (length * depth, depth)), 1
    return tuple(step * less(1, extent) for step, extent in zip(steps, shape, strict=True))


def _attention_shapes(call: Call) -> list[Extents]:
    shape = attention_geometry(call)
    return [(shape.batch, shape.queries, shape.heads * shape.value_depth)]


def _attend(
    call: Call, query: Array, key: Array, value: Array, mask: Array | None, spans: Array | None
) -> Array:
    """With `causal`, query i sees keys 0 to i. A query whose scores are all minus infinity gives zeros.

    With `nan_to_zero`, so does one whose softmax is NaN. A `softcap` squeezes the scaled products into
    plus or minus that number, by a hyperbolic tangent, before the mask is added.
    """
    shape = attention_geometry(call)

    def by_head(position: int, rows: Array) -> Array:
        batch, heads, length, depth = _by_head(call, position)
        split = rows if rows.ndim == 4 else rows.reshape(batch, length, heads, depth).swapaxes(1, 2)
        return without_float16(split).repeat(shape.heads // heads, 1)

    query, key, value = map(by_head, range(3), (query, key, value))
    added = np.broadcast_to(np.float32(0) if mask is None else without_float16(mask), shape.scores_shape)
    if call["causal"]:
        added = np.where(np.tri(shape.queries, shape.keys, dtype=bool), added, -np.inf)
    if spans is not None:
        columns, (starts, stops) = np.arange(shape.keys), np.split(spans[:, None], 2, -1)
        added = np.where((starts <= columns) & (columns < stops), added, -np.inf)
    products = query @ key.mT * float(call["scale"])
    if cap := float(call["softcap"]):
        products = np.tanh(products / cap) * cap
    scores = np.where(added <= EXCLUDING, added, products + added)
    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    odds = np.exp(scores - np.where(highest == -np.inf, 0, highest))
    total = odds.sum(-1, keepdims=True)
    result = _weighted(odds / np.maximum(total, 1), value, added)  # The highest score alone gives 1.
    if call["nan_to_zero"]:
        result = np.where(np.isnan(total), 0, result)
    return result.swapaxes(1, 2).reshape(call.output.extents)


def _weighted(weights: Array, value: Array, mask: Array) -> Array:
    """Their product, less the keys that the mask left with no weight, since 0 times NaN would be NaN."""
    finite = np.isfinite(value)
    result: Array = weights @ np.where(finite, value, 0)
    for at in np.flatnonzero(~finite.all((0, 1, 3))):
        weight, row = weights[..., at, None], np.where(finite[:, :, at], 0, value[:, :, at])[:, :, None]
        result += np.where((weight == 0) & (mask[..., at, None] <= EXCLUDING), 0, weight * row)
    return result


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
        name="RMS_NORMALIZATION",
        traits=Trait.NORMALIZATION,
        inputs="input scale",
        attrs={"epsilon": Attr(Param.FLOAT, 1e-5)},
        types=uniform_types({}, F32, F16),
        shapes=_layer_shapes,
        reference=_rms,
    ),
    Signature(
        name="ROTARY_EMBEDDING",
        inputs="input cos sin",
        attrs={"interleaved": Attr(Param.BOOL, False)},
        types=uniform_types({}, F32, F16),
        shapes=_rotary_shapes,
        reference=_rotary,
    ),
    Signature(
        name="ATTENTION",
        inputs="query key value mask? spans?",
        attrs={
            "heads": Attr(Param.INT),
            "scale": Attr(Param.FLOAT),
            "causal": Attr(Param.BOOL, False),
            "key_heads": Attr(Param.INT, None),
            "nan_to_zero": Attr(Param.BOOL, False),
            "softcap": Attr(Param.FLOAT, 0.0),
        },
        types=[Types((kind, kind, kind, kind, I32), (kind,), None) for kind in (F32, F16, F64)],
        shapes=_attention_shapes,
        reference=_attend,
        work=_attention_work,
    ),
)
