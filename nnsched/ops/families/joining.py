"""Operations that join tensors along an axis, or take one apart along it."""

from itertools import accumulate, pairwise

import numpy as np

from nnsched.core.errors import BadDataError, require
from nnsched.core.levels import L1, L3, L6, FeatureLevel
from nnsched.graph.graph import FromTensor
from nnsched.graph.quantization import dequantize, quantize
from nnsched.graph.types import Array, Extents
from nnsched.ops.movement import axis_of, check_quantization_kept, moved_types, replaced, since, vector
from nnsched.ops.numeric import normalized_axis
from nnsched.ops.signature import Attr, Call, Form, Param, Signature, Trait


def needs_requantization(call: Call, position: int) -> bool:
    """Whether this input of a CONCATENATION cannot simply be copied."""
    return call.output.kind.is_quantized and call.input(position).quantization != call.output.quantization


def _check_some_inputs(call: Call) -> None:
    require(call.inputs, "it needs at least one input")


def _concatenation_level(call: Call) -> FeatureLevel:
    return L3 if any(needs_requantization(call, at) for at in range(len(call.inputs))) else L1


def _concatenation_shapes(call: Call) -> list[Extents]:
    first, axis, total = call.shape(), axis_of(call), 0
    for position in range(len(call.inputs)):
        shape = call.shape(position)
        if len(shape) != len(first) or replaced(shape, axis) != replaced(first, axis):
            raise BadDataError(f"{call.input(position)} cannot be joined to {call.input()} along axis {axis}")
        total += shape[axis]
    return [replaced(first, axis, total)]


def _concatenate(call: Call, *parts: Array) -> Array:
    alike = [
        quantize(dequantize(part, call.input(at)), call.output) if needs_requantization(call, at) else part
        for at, part in enumerate(parts)
    ]
    return np.concatenate(alike, call["axis"])


def _check_pack(call: Call) -> None:
    _check_some_inputs(call)
    check_quantization_kept(call, *range(len(call.inputs)))


def _pack_shapes(call: Call) -> list[Extents]:
    first = call.shape()
    for position in range(len(call.inputs)):
        if call.shape(position) != first:
            raise BadDataError(f"{call.input(position)} cannot be packed with {call.input()}")
    axis = normalized_axis(call["axis"], len(first) + 1)
    return [(*first[:axis], len(call.inputs), *first[axis:])]


def _check_split(call: Call) -> None:
    count = call["num_splits"]
    fits = isinstance(count, FromTensor) or count == len(call.outputs)
    require(fits, f"num_splits is {count}, but there are {len(call.outputs)} outputs")


def _split_shapes(call: Call) -> list[Extents]:
    shape, axis, count = call.shape(), axis_of(call), len(call.outputs)
    require(shape[axis] % count == 0, f"an extent of {shape[axis]} does not split into {count} equal parts")
    return [replaced(shape, axis, shape[axis] // count)] * count


def _split_v_shapes(call: Call) -> list[Extents]:
    shape, axis, count = call.shape(), axis_of(call), len(call.outputs)
    sizes = vector(call, "size_splits", count, limit=count)
    rest = shape[axis] - sum(size for size in sizes if size != -1)
    resolved = [rest if size == -1 else size for size in sizes]
    fits = sizes.count(-1) <= 1 and all(size >= 0 for size in resolved) and sum(resolved) == shape[axis]
    require(fits, f"an extent of {shape[axis]} does not split into {list(sizes)}")
    return [replaced(shape, axis, size) for size in resolved]


def _split(call: Call, data: Array) -> list[Array]:
    axis = axis_of(call)
    edges = accumulate((type_.extents[axis] for type_ in call.outputs), initial=0)
    return [data[(*[slice(None)] * axis, slice(start, stop))] for start, stop in pairwise(edges)]


def _unpack_shapes(call: Call) -> list[Extents]:
    shape, axis, count = call.shape(), axis_of(call), len(call.outputs)
    require(shape[axis] == count, f"axis {axis} of {call.input()} does not unpack into {count} outputs")
    return [replaced(shape, axis)] * count


def _unpack(call: Call, data: Array) -> list[Array]:
    stacked = np.moveaxis(data, call["axis"], 0)
    return [stacked[position, ...] for position in range(len(stacked))]


SIGNATURES = (
    Signature(
        name="CONCATENATION",
        traits=Trait.COPY,
        inputs="inputs*",
        attrs={"axis": Attr(Param.INT)},
        types=moved_types(since(L1)),
        forms=[Form("inputs axis", L1)],
        check=_check_some_inputs,
        level=_concatenation_level,
        shapes=_concatenation_shapes,
        reference=_concatenate,
    ),
    Signature(
        name="PACK",
        traits=Trait.COPY,
        mixes_rows=lambda call, axis: False,
        inputs="inputs*",
        attrs={"axis": Attr(Param.INT, 0)},
        types=moved_types(since(L6, int32=L6)),
        forms=[Form("axis inputs", L6)],
        nnapi_max_rank=None,
        check=_check_pack,
        level=lambda call: None if call.input().rank == 0 else L6,
        shapes=_pack_shapes,
        reference=lambda call, *parts: np.stack(parts, call["axis"]),
    ),
    Signature(
        name="SPLIT",
        traits=Trait.COPY,
        inputs="input",
        attrs={"axis": Attr(Param.INT, 0), "num_splits": Attr(Param.INT)},
        outputs=None,
        types=moved_types(since(L3, int32=L3)),
        forms=[Form("input axis num_splits", L3)],
        nnapi_max_rank=None,
        keeps_quantization=True,
        check=_check_split,
        shapes=_split_shapes,
        reference=_split,
    ),
    Signature(
        name="SPLIT_V",
        size_attrs=("size_splits",),
        traits=Trait.COPY,
        inputs="input",
        attrs={"size_splits": Attr(Param.INTS), "axis": Attr(Param.INT, 0)},
        outputs=None,
        types=moved_types({}),
        keeps_quantization=True,
        shapes=_split_v_shapes,
        reference=_split,
    ),
    Signature(
        name="UNPACK",
        traits=Trait.COPY,
        inputs="input",
        attrs={"axis": Attr(Param.INT, 0)},
        outputs=None,
        types=moved_types({}),
        keeps_quantization=True,
        shapes=_unpack_shapes,
        reference=_unpack,
    ),
)
