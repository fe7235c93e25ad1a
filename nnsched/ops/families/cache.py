"""A decoder's cache of keys or values, in which each batch has a length of its own."""

import numpy as np

from nnsched.core.errors import require
from nnsched.graph.sizes import larger
from nnsched.graph.types import Array, Extents
from nnsched.ops.numeric import F16, F32, I32
from nnsched.ops.signature import Attr, Call, Param, Signature, Trait, Types

MISPLACED = "the new rows must start within the past, or at its end, and must fit in the total length"


def _shapes(call: Call) -> list[Extents]:
    (batch, heads, held, depth), new = call.shape(), call.shape(1)
    fits = (*new[:2], new[3]) == (batch, heads, depth)
    require(fits, f"rows of {list(new)} do not continue a past of {list(call.shape())}")
    require(call.shape(2) == (batch,), f"it needs a start for each of {batch} batches, not {call.input(2)}")
    return [(batch, heads, larger(held, call["length"]), depth)]


def _append(call: Call, past: Array, new: Array, starts: Array) -> Array:
    """Of [batch, heads, rows, depth], each batch keeps the rows before its start, and the new ones follow.

    The result has `length` rows, or as many as the past if that is more. The rest of them are zeros, though
    a device that works in place may leave what the past had there.
    """
    result, count = np.zeros(call.output.extents, past.dtype), new.shape[2]
    for at, start in enumerate(starts.tolist()):
        require(0 <= start <= min(past.shape[2], result.shape[2] - count), MISPLACED)
        result[at, :, :start], result[at, :, start : start + count] = past[at, :, :start], new[at]
    return result


SIGNATURES = (
    Signature(
        name="APPEND_ROWS",
        traits=Trait.COPY,
        inputs="past new starts",
        ranks={"past": 4, "new": 4, "starts": 1},
        attrs={"length": Attr(Param.INT)},
        size_attrs=("length",),
        types=[Types((kind, kind, I32), (kind,), None) for kind in (F32, F16)],
        shapes=_shapes,
        reference=_append,
    ),
)
