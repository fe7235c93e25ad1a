"""Operations that give the same elements, in the same order, another shape."""

import math
from collections.abc import Sequence

from nnsched.core.errors import require
from nnsched.core.levels import L1, L2, L3, L6
from nnsched.graph.sizes import is_fixed, same
from nnsched.graph.types import Array, Extents, Kind
from nnsched.ops.movement import moved_types, remaining_shape, since, vector
from nnsched.ops.numeric import F16, F32, I32, I64, normalized_axis
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait, Types

_PLAIN = (F32, F16, I32, I64, Kind.INT16, Kind.INT8, Kind.UINT32, Kind.UINT8)


def _reshape_shapes(call: Call) -> list[Extents]:
    source, shape = call.shape(), vector(call, "shape")
    if call["copy_zeros"]:
        require(
            0 not in shape[len(source) :], f"a 0 in {list(shape)} has no extent of {call.input()} to copy"
        )
        copied = (old if same(new, old) else new or old for new, old in zip(shape, source, strict=False))
        shape = *copied, *shape[len(source) :]
    negative = [extent for extent in shape if extent < 0]
    require(
        negative in ([], [-1]), f"the shape {list(shape)} may have one extent of -1, and no other below zero"
    )
    result = shape
    if negative:
        missing = _missing_extent(source, [extent for extent in shape if extent >= 0])
        result = tuple(missing if extent < 0 else extent for extent in shape)
    require(math.prod(result) == math.prod(source), f"{call.input()} cannot have the shape {list(shape)}")
    return [result]


def _missing_extent(source: Extents, others: Sequence[int]) -> int:
    """Where both shapes have an empty axis, the other axes still tell what -1 stands for."""
    rest, unmatched = list(source), []
    for extent in others:
        if is_fixed(extent) or not any(same(extent, each) for each in rest):
            unmatched.append(extent)
        else:  # An open extent on both sides cancels out, even when it is zero.
            del rest[next(at for at, each in enumerate(rest) if same(extent, each))]
    if 0 in unmatched:
        return math.prod(filter(None, rest)) // math.prod(filter(None, unmatched))
    return math.prod(rest) // math.prod(unmatched)


def _squeeze_shapes(call: Call) -> list[Extents]:
    shape = call.shape()
    named = {normalized_axis(axis, len(shape)) for axis in vector(call, "axes")}
    for axis in named:
        require(shape[axis] == 1, f"axis {axis} of {call.input()} cannot be squeezed, as its extent is not 1")
    dropped = named or {axis for axis, extent in enumerate(shape) if extent == 1}
    return [remaining_shape(call, tuple(n for axis, n in enumerate(shape) if axis not in dropped))]


def _expand_shapes(call: Call) -> list[Extents]:
    shape = call.shape()
    axis = normalized_axis(call["axis"], len(shape) + 1)
    return [(*shape[:axis], 1, *shape[axis:])]


def _reshape(call: Call, data: Array) -> Array:
    return data.reshape(call.output.extents)


def _bitcast_shapes(call: Call) -> list[Extents]:
    shape, source, target = call.shape(), call.input().dtype.itemsize, call.output.dtype.itemsize
    if source >= target:
        return [shape if source == target else (*shape, source // target)]
    parts = target // source
    require(shape[-1:] == (parts,), f"the last axis of {call.input()} must have {parts} elements to join")
    return [shape[:-1]]


SIGNATURES = (
    Signature(
        name="RESHAPE",
        size_attrs=("shape",),
        traits=Trait.RESHAPE,
        mixes_rows=lambda call, axis: False,
        inputs="input",
        # With `copy_zeros`, a 0 stands for the input's extent along that axis, as in ONNX.
        attrs={"shape": Attr(Param.INTS), "copy_zeros": Attr(Param.BOOL, False)},
        types=moved_types(since(L1, int32=L6)),
        forms=[Form("input shape", L1)],
        keeps_quantization=True,
        shapes=_reshape_shapes,
        reference=_reshape,
    ),
    Signature(
        name="SQUEEZE",
        traits=Trait.RESHAPE,
        inputs="input",
        attrs={"axes": Attr(Param.INTS, ()), "to_scalar": Attr(Param.BOOL, False)},
        types=moved_types(since(L2)),
        forms=[Form("input axes", L2)],
        keeps_quantization=True,
        shapes=_squeeze_shapes,
        reference=_reshape,
    ),
    Signature(
        name="EXPAND_DIMS",
        traits=Trait.RESHAPE,
        mixes_rows=lambda call, axis: False,
        inputs="input",
        attrs={"axis": Attr(Param.INT)},
        types=moved_types(since(L3, int32=L3)),
        forms=[Form("input axis", L3)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        shapes=_expand_shapes,
        reference=_reshape,
    ),
    Signature(
        name="BITCAST",
        inputs="input",
        types=[Types((source,), (target,), None) for source in _PLAIN for target in _PLAIN],
        shapes=_bitcast_shapes,
        reference=lambda call, data: _reshape(call, data.ravel().view(call.output.dtype)),
    ),
)
