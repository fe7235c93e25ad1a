"""Transposes around operations whose kernels work along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnsched.kernels.cpu.places import Site
from nnsched.kernels.cpu.rewrites.draft import Draft, Rewrite
from nnsched.kernels.cpu.rules.statistics import NORMALIZATIONS, POOLS


def _between_transposes(draft: Draft, site: Site, order: Sequence[int], **changed: Any) -> bool:
    operation = site.operation
    turned = draft.add("TRANSPOSE", site.source(), perm=tuple(order))
    result = draft.tensor(
        site.call.output.with_shape(tuple(site.call.output.extents[axis] for axis in order))
    )
    draft.add(operation.kind, turned, *operation.inputs[1:], to=result, **{**operation.attrs, **changed})
    draft.add("TRANSPOSE", result, to=site.result, perm=tuple(np.argsort(order).tolist()))
    return True


def channels_last(draft: Draft, site: Site) -> bool:
    if not site.call["nchw"]:
        return False
    order, shape = (0, 2, 3, 1), site.call.attrs.get("output_shape")
    changed = {"output_shape": tuple(shape[axis] for axis in order)} if shape else {}
    return _between_transposes(draft, site, order, nchw=False, **changed)


def _axis_last(draft: Draft, site: Site) -> bool:
    *others, last = axes = range(len(site.call.shape()))
    axis = axes[site.call["axis"]]
    return axis != last and _between_transposes(
        draft, site, [*others[:axis], *axes[axis + 1 :], axis], axis=-1
    )


REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys((*POOLS, "RESIZE_BILINEAR"), channels_last),
    **dict.fromkeys(NORMALIZATIONS, _axis_last),
}
