"""Operations that are a few elementwise steps and reductions."""

from functools import partial, reduce
from typing import Any

import numpy as np

from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cpu.places import Site
from nnsched.kernels.cpu.rewrites.draft import FLOAT, Draft, Rewrite
from nnsched.kernels.cpu.rewrites.movement import sliced
from nnsched.ops.families.reduction import reduced_axes

_COMBINING = {
    "MEAN": "ADD",
    "REDUCE_SUM": "ADD",
    "REDUCE_PROD": "MUL",
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
}


def _instance_normalization(draft: Draft, site: Site) -> bool:
    call, image = site.call, draft.convert(site.source(), FLOAT)
    plane: dict[str, Any] = {"axes": (2, 3) if call["nchw"] else (1, 2), "keep_dims": 1}
    centred = draft.add("SUB", image, draft.add("MEAN", image, **plane))
    variance = draft.add("MEAN", draft.add("SQUARE", centred), **plane)
    deviation = draft.add("SQRT", draft.add("ADD", variance, draft.number(call["epsilon"])))
    scaled = draft.add("MUL", centred, draft.add("DIV", draft.number(call["gamma"]), deviation))
    draft.convert(draft.add("ADD", scaled, draft.number(call["beta"])), site.result)
    return True


def _add_n(draft: Draft, site: Site) -> bool:
    """Reals are rounded to the output's type only once."""
    kind = site.call.output.kind
    widens = kind.is_quantized or kind is Kind.FLOAT16
    *others, last = terms = [draft.convert(each, FLOAT) if widens else each for each in site.operation.reads]
    if others and not widens:
        draft.add("ADD", reduce(partial(draft.add, "ADD"), others), last, to=site.result)
    else:
        draft.convert(reduce(partial(draft.add, "ADD"), terms), site.result)
    return True


def _logical_reduction(kind: str, draft: Draft, site: Site) -> bool:
    draft.convert(draft.add(kind, draft.convert(site.source(), FLOAT), **site.operation.attrs), site.result)
    return True


def _integer_reduction(kind: str, draft: Draft, site: Site) -> bool:
    """Folds each axis in half until one element is left, by an elementwise operation of this kind."""
    source, result = site.call.input(), site.call.output
    if source.kind.is_float or source.kind.is_quantized:
        return False
    totals = draft.convert(site.source(), TensorType(Kind.INT64, None))
    for axis in reduced_axes(site.call):
        while (extent := draft.type(totals).extents[axis]) > 1:
            half, whole = extent // 2, [slice(None)] * axis
            ends = (sliced(draft, totals, *whole, end) for end in (slice(half), slice(-half, None)))
            middle = [sliced(draft, totals, *whole, slice(half, -half))] if extent % 2 else []
            totals = draft.add("CONCATENATION", draft.add(kind, *ends), *middle, axis=axis)
    if site.operation.kind == "MEAN":
        count = draft.constant(np.array(source.size // result.size, np.int64))
        totals = draft.add("DIV", totals, count, truncate=True)
    draft.convert(draft.add("RESHAPE", totals, shape=result.extents), site.result)
    return True


def _one_hot(draft: Draft, site: Site) -> bool:
    indices, *choices = site.operation.reads
    shape = site.call.output.extents
    axis = site.call["axis"] % len(shape)
    classes = np.arange(shape[axis], dtype=site.call.input().dtype).reshape(-1, *[1] * len(shape[axis + 1 :]))
    indices = draft.add("EXPAND_DIMS", indices, axis=axis)
    hot = draft.add("EQUAL", indices, draft.constant(classes), to=TensorType(Kind.BOOL, None))
    draft.add("SELECT", hot, *(draft.add("RESHAPE", each, shape=()) for each in choices), to=site.result)
    return True


REWRITES: dict[str, Rewrite] = {
    "ADD_N": _add_n,
    "INSTANCE_NORMALIZATION": _instance_normalization,
    "ONE_HOT": _one_hot,
    **{name: partial(_integer_reduction, kind) for name, kind in _COMBINING.items()},
    "REDUCE_ALL": partial(_logical_reduction, "REDUCE_MIN"),
    "REDUCE_ANY": partial(_logical_reduction, "REDUCE_MAX"),
}
