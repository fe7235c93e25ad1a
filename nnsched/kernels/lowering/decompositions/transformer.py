"""A transformer's fused operations in plainer ones, for a back end that lacks their kernels."""

import numpy as np

from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.lowering.decompositions.decomposer import FLOAT, Decomposer, Decomposition
from nnsched.kernels.lowering.decompositions.movement import padded, sliced
from nnsched.kernels.lowering.sites import Site
from nnsched.ops.families.transformer import attention_geometry

_BOOL = TensorType(Kind.BOOL, None)


def _rms_normalization(decomposer: Decomposer, site: Site) -> bool:
    x, scale = (decomposer.convert(each, FLOAT) for each in site.operation.reads)
    axes = tuple(range(len(site.call.shape()))[-len(site.call.shape(1)) :])
    mean = decomposer.add("MEAN", decomposer.add("SQUARE", x), axes=axes, keep_dims=1)
    gain = decomposer.add("RSQRT", decomposer.add("ADD", mean, decomposer.number(site.call["epsilon"])))
    decomposer.convert(decomposer.add("MUL", decomposer.add("MUL", x, gain), scale), site.result)
    return True


def _rotary_embedding(decomposer: Decomposer, site: Site) -> bool:
    x, cos, sin = (decomposer.convert(each, FLOAT) for each in site.operation.reads)
    (*rows, depth), width = site.call.output.extents, site.call.shape(1)[-1]
    if site.call.shape() != site.call.output.extents:
        x = decomposer.add("BROADCAST_TO", x, shape=site.call.output.extents)
    channels, whole = np.arange(width, dtype=np.int32), [slice(None)] * len(rows)
    partners = channels ^ 1 if site.call["interleaved"] else np.roll(channels, width // 2)
    signs = decomposer.constant(np.sign(channels - partners).astype(np.float32))
    swapped = decomposer.add("GATHER", x, decomposer.constant(partners), axis=len(rows))
    own = x if width == depth else sliced(decomposer, x, *whole, slice(width))
    terms = decomposer.add("MUL", own, cos), decomposer.add("MUL", swapped, decomposer.add("MUL", sin, signs))
    turned = decomposer.add("ADD", *terms)
    if width < depth:
        kept = sliced(decomposer, x, *whole, slice(width, None))
        turned = decomposer.add("CONCATENATION", turned, kept, axis=len(rows))
    decomposer.convert(turned, site.result)
    return True


def _attention_by_mask(decomposer: Decomposer, site: Site) -> bool:
    """Its spans become part of its mask."""
    *operands, mask, spans = map(site.input, range(5))
    if spans is None:
        return False
    columns = decomposer.constant(np.arange(attention_geometry(site.call).keys, dtype=np.int32))
    spans, whole = decomposer.add("EXPAND_DIMS", spans, axis=1), [slice(None)] * 3
    starts, stops = (sliced(decomposer, spans, *whole, slice(at, at + 1)) for at in range(2))
    after = decomposer.add("GREATER_EQUAL", columns, starts, to=_BOOL)
    seen = decomposer.add("LOGICAL_AND", after, decomposer.add("LESS", columns, stops, to=_BOOL))
    zero, lowest = (decomposer.constant(np.array(each, site.call.output.dtype)) for each in (0, -np.inf))
    mask = decomposer.add("SELECT", seen, zero if mask is None else mask, lowest, to=site.call.output)
    decomposer.add("ATTENTION", *operands, mask, to=site.result, **site.operation.attrs)
    return True


def _append_rows(decomposer: Decomposer, site: Site) -> bool:
    """Each row is gathered from the past, the new rows and a row of zeros, end to end."""
    past, new, starts = site.operation.reads
    held, added = site.call.shape()[2], site.call.shape(1)[2]
    rows = padded(
        decomposer, decomposer.add("CONCATENATION", past, new, axis=2), [(0, 0), (0, 0), (0, 1), (0, 0)]
    )
    places = decomposer.constant(np.arange(site.call.output.extents[2], dtype=np.int32))
    starts = decomposer.add("EXPAND_DIMS", starts, axis=1)
    later = decomposer.add(
        "MINIMUM", decomposer.add("SUB", places, starts), decomposer.integer(added, Kind.INT32)
    )
    later = decomposer.add("ADD", later, decomposer.integer(held, Kind.INT32))
    is_kept = decomposer.add("LESS", places, starts, to=_BOOL)
    sources = decomposer.add("SELECT", is_kept, places, later, to=TensorType(Kind.INT32, None))
    batch, heads, _, depth = site.call.shape()
    planes = np.arange(batch * heads, dtype=np.int32).reshape(batch, heads, 1) * (held + added + 1)
    sources = decomposer.add(
        "ADD", decomposer.add("EXPAND_DIMS", sources, axis=1), decomposer.constant(planes)
    )
    decomposer.add(
        "GATHER", decomposer.add("RESHAPE", rows, shape=(-1, depth)), sources, to=site.result, axis=0
    )
    return True


DECOMPOSITIONS: dict[str, Decomposition] = {
    "APPEND_ROWS": _append_rows,
    "RMS_NORMALIZATION": _rms_normalization,
    "ROTARY_EMBEDDING": _rotary_embedding,
    "ATTENTION": _attention_by_mask,
}
