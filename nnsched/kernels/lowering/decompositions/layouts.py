"""Transposes around operations whose kernels work along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnsched.kernels.lowering.decompositions.decomposer import Decomposer, Decomposition
from nnsched.kernels.lowering.sites import Site
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait


def _between_transposes(decomposer: Decomposer, site: Site, order: Sequence[int], **changed: Any) -> bool:
    operation = site.operation
    turned = decomposer.add("TRANSPOSE", site.source(), perm=tuple(order))
    result = decomposer.tensor(
        site.call.output.with_shape(tuple(site.call.output.extents[axis] for axis in order))
    )
    decomposer.add(operation.kind, turned, *operation.inputs[1:], to=result, **{**operation.attrs, **changed})
    decomposer.add("TRANSPOSE", result, to=site.result, perm=tuple(np.argsort(order).tolist()))
    return True


def channels_last(decomposer: Decomposer, site: Site) -> bool:
    if not site.call["nchw"]:
        return False
    order, shape = (0, 2, 3, 1), site.call.attrs.get("output_shape")
    changed = {"output_shape": tuple(shape[axis] for axis in order)} if shape else {}
    return _between_transposes(decomposer, site, order, nchw=False, **changed)


def _axis_last(decomposer: Decomposer, site: Site) -> bool:
    *others, last = axes = range(len(site.call.shape()))
    axis = axes[site.call["axis"]]
    return axis != last and _between_transposes(
        decomposer, site, [*others[:axis], *axes[axis + 1 :], axis], axis=-1
    )


DECOMPOSITIONS: dict[str, Decomposition] = {
    **dict.fromkeys((*kinds_with(Trait.POOL), "RESIZE_BILINEAR"), channels_last),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), _axis_last),
}
