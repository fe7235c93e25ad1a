"""Operations that are a few elementwise steps and reductions."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from nnsched.graph.sizes import is_fixed
from nnsched.graph.types import Kind, TensorType
from nnsched.kernels.lowering.decompositions.decomposer import FLOAT, Decomposer, Decomposition
from nnsched.kernels.lowering.decompositions.movement import sliced
from nnsched.kernels.lowering.sites import Site
from nnsched.ops.families.reduction import reduced_axes

_COMBINING = {
    "MEAN": "ADD",
    "REDUCE_SUM": "ADD",
    "REDUCE_PROD": "MUL",
    "REDUCE_MAX": "MAXIMUM",
    "REDUCE_MIN": "MINIMUM",
}


def _instance_normalization(decomposer: Decomposer, site: Site) -> bool:
    call, image = site.call, decomposer.convert(site.source(), FLOAT)
    plane: dict[str, Any] = {"axes": (2, 3) if call["nchw"] else (1, 2), "keep_dims": 1}
    centred = decomposer.add("SUB", image, decomposer.add("MEAN", image, **plane))
    variance = decomposer.add("MEAN", decomposer.add("SQUARE", centred), **plane)
    deviation = decomposer.add("SQRT", decomposer.add("ADD", variance, decomposer.number(call["epsilon"])))
    scaled = decomposer.add(
        "MUL", centred, decomposer.add("DIV", decomposer.number(call["gamma"]), deviation)
    )
    decomposer.convert(decomposer.add("ADD", scaled, decomposer.number(call["beta"])), site.result)
    return True


def _add_n(decomposer: Decomposer, site: Site) -> bool:
    """Reals are rounded to the output's type only once."""
    kind = site.call.output.kind
    widens = kind.is_quantized or kind is Kind.FLOAT16
    *others, last = terms = [
        decomposer.convert(each, FLOAT) if widens else each for each in site.operation.reads
    ]
    if others and not widens:
        decomposer.add("ADD", reduce(partial(decomposer.add, "ADD"), others), last, to=site.result)
    else:
        decomposer.convert(reduce(partial(decomposer.add, "ADD"), terms), site.result)
    return True


def _logical_reduction(kind: str, decomposer: Decomposer, site: Site) -> bool:
    decomposer.convert(
        decomposer.add(kind, decomposer.convert(site.source(), FLOAT), **site.operation.attrs), site.result
    )
    return True


def _integer_reduction(kind: str, decomposer: Decomposer, site: Site) -> bool:
    """Folds each axis in half until one element is left, by an elementwise operation of this kind."""
    source, result = site.call.input(), site.call.output
    if source.kind.is_float or source.kind.is_quantized:
        return False
    totals = decomposer.convert(site.source(), TensorType(Kind.INT64, None))
    axes, name = reduced_axes(site.call), site.operation.kind
    if not is_fixed(*(source.extents[axis] for axis in axes)):  # Then it needs a kernel, if only for INT64.
        if source.kind is result.kind is Kind.INT64 and name != "MEAN":
            return False
        totals = decomposer.add(
            "REDUCE_SUM" if name == "MEAN" else name, totals, axes=tuple(axes), keep_dims=1
        )
    for axis in axes:
        while (extent := decomposer.type(totals).extents[axis]) > 1:
            half, whole = extent // 2, [slice(None)] * axis
            ends = (sliced(decomposer, totals, *whole, end) for end in (slice(half), slice(-half, None)))
            middle = [sliced(decomposer, totals, *whole, slice(half, -half))] if extent % 2 else []
            totals = decomposer.add("CONCATENATION", decomposer.add(kind, *ends), *middle, axis=axis)
    if name == "MEAN":
        count = decomposer.integer(math.prod(source.extents[axis] for axis in axes), Kind.INT64)
        totals = decomposer.add("DIV", totals, count, truncate=True)
    decomposer.convert(decomposer.add("RESHAPE", totals, shape=result.extents), site.result)
    return True


def _one_hot(decomposer: Decomposer, site: Site) -> bool:
    indices, *choices = site.operation.reads
    shape = site.call.output.extents
    axis = site.call["axis"] % len(shape)
    classes = np.arange(shape[axis], dtype=site.call.input().dtype).reshape(-1, *[1] * len(shape[axis + 1 :]))
    indices = decomposer.add("EXPAND_DIMS", indices, axis=axis)
    hot = decomposer.add("EQUAL", indices, decomposer.constant(classes), to=TensorType(Kind.BOOL, None))
    decomposer.add(
        "SELECT", hot, *(decomposer.add("RESHAPE", each, shape=()) for each in choices), to=site.result
    )
    return True


DECOMPOSITIONS: dict[str, Decomposition] = {
    "ADD_N": _add_n,
    "INSTANCE_NORMALIZATION": _instance_normalization,
    "ONE_HOT": _one_hot,
    **{name: partial(_integer_reduction, kind) for name, kind in _COMBINING.items()},
    "REDUCE_ALL": partial(_logical_reduction, "REDUCE_MIN"),
    "REDUCE_ANY": partial(_logical_reduction, "REDUCE_MAX"),
}
