"""Operations that are a few elementwise steps and reductions."""

from functools import partial, reduce
from typing import Any

import numpy as np

from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.cpu.places import Site
from nnsched.kernels.cpu.rewrites.draft import FLOAT, Draft, Rewrite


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
    "REDUCE_ALL": partial(_logical_reduction, "REDUCE_MIN"),
    "REDUCE_ANY": partial(_logical_reduction, "REDUCE_MAX"),
}
